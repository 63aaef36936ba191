"""Where an epoch's batches come from. Given the seed, each epoch can be replayed from any batch."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol

import numpy as np

from ..checks import Array
from .batches import Minibatch, as_minibatch
from .columns import Chosen
from .fingerprints import GROUPS
from .samples import Samples

# Bucketing sorts this many batches' samples at a time: few enough that batches vary by epoch.
BUCKET_BATCHES = 20
PROBED_SAMPLES, PROBED_STEPS = 32, 64
# Where an epoch reads only some of the samples, a fingerprint reads as many, but at least these.
MIN_FINGERPRINTED_SAMPLES = 4096


class Source(Protocol):
    # Whether an epoch takes up where the one before stopped.
    is_continuous: bool

    def batches(self, seed: int, epoch: int, first: int) -> Iterator[tuple[Samples, Chosen]]:
        """The epoch's batches from number `first` on."""

    def count_updates(self, seed: int, epoch: int, window: int | None) -> int | None:
        """How many windows the epoch has, if that is known without reading it."""

    def describe(self) -> dict[str, Any]:
        """What must be the same for a run to resume."""

    def probe(self) -> Array:
        """Sums over a few samples, which are all that a checkpoint of 0.1.0 knows of the values."""

    def parts(self) -> Iterator[tuple[Samples, Array]]:
        """The samples and rows to fingerprint: those that can be read without using them up."""


class ArraySource:
    is_continuous = False

    def __init__(
        self, samples: Samples, batch_size: int, shuffle: bool, bucket: bool, limit: int | None
    ) -> None:
        if not samples.count:
            raise ValueError(f"{samples.prefix}x must hold at least one sample, got none")
        self.samples, self.batch_size, self.limit = samples, batch_size, limit
        self.shuffle, self.bucket = shuffle, bucket

    def batches(self, seed: int, epoch: int, first: int) -> Iterator[tuple[Samples, Chosen]]:
        return zip(
            itertools.repeat(self.samples), itertools.islice(self._plan(seed, epoch), first, None)
        )

    def count_updates(self, seed: int, epoch: int, window: int | None) -> int:
        if window is None:
            return len(range(0, self.samples.count, self.batch_size)[: self.limit])
        return sum(len(self.samples.windows(rows, window)) for rows in self._plan(seed, epoch))

    def describe(self) -> dict[str, Any]:
        samples = self.samples
        return {
            **{f"shape of {column.name}": column.shape for column, _ in samples.columns()},
            "shape of sample_weight": None,
            **{f"shape of {own.name}": own.shape for _, own in samples.columns() if own},
            "shape of resets": samples.resets and samples.resets.shape,
            "sum of lengths": None if samples.lengths is None else int(samples.lengths.sum()),
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "bucket": self.bucket,
            "steps_per_epoch": self.limit,
        }

    def probe(self) -> Array:
        chosen = np.linspace(0, self.samples.count - 1, PROBED_SAMPLES).astype(int)
        parts = [
            array.astype(float)
            for row in chosen
            for _, array in self.samples.live(row, slice(0, PROBED_STEPS))
        ]
        # Each sign apart, as a sum that cancels cannot be compared with a relative tolerance.
        return np.array([(part[part > 0].sum(), part[part < 0].sum()) for part in parts])

    def parts(self) -> Iterator[tuple[Samples, Array]]:
        count = read = self.samples.count
        if self.limit is not None:
            # Bucketing may draw an epoch's last batch from anywhere in its pool.
            batches = self.limit + (-self.limit % BUCKET_BATCHES if self.bucket else 0)
            read = min(max(batches * self.batch_size, MIN_FINGERPRINTED_SAMPLES), count)
        rows = np.arange(read) * count // read if self.shuffle else np.arange(read)
        return ((self.samples, group) for group in np.array_split(rows, min(GROUPS, read)))

    def _plan(self, seed: int, epoch: int) -> Iterator[Chosen]:
        count, size, lengths = self.samples.count, self.batch_size, self.samples.lengths
        starts: Any = range(0, count, size)
        if not (self.shuffle or (self.bucket and lengths is not None)):
            return (slice(start, start + size) for start in starts[: self.limit])
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(count) if self.shuffle else np.arange(count)
        if self.bucket and lengths is not None:
            pools = np.arange(count) // (BUCKET_BATCHES * size)
            order = order[np.lexsort((lengths[order], pools))]
            starts = rng.permutation(starts) if self.shuffle else starts
        return (order[start : start + size] for start in starts[: self.limit])


class IterableSource:
    """Batches that the caller makes: an iterable, or a function that returns one for each epoch."""

    def __init__(
        self,
        read: Callable[[Minibatch, str], Samples],
        name: str,
        batches: Any,
        limit: int | None,
        epochs: int,
        may_be_empty: bool = False,
    ) -> None:
        is_array = hasattr(batches, "__array__") or isinstance(batches, str | Mapping)
        iterates = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if is_array or not (iterates or callable(batches)):
            other = "come with y" if name == "x" else "be a tuple (x, y)"
            raise TypeError(
                f"{name} must {other}, or be an iterable of batches, got {type(batches).__name__}"
            )
        self.read, self.name, self.given, self.limit = read, name, batches, limit
        self.is_function, self.is_continuous = not iterates, isinstance(batches, Iterator)
        if self.is_continuous and epochs > 1 and limit is None:
            raise ValueError(
                f"{name} is an iterator, which can be read only once, but epochs is {epochs}: pass "
                "a list or a function that returns a new iterator"
                + (", or set steps_per_epoch" if name == "x" else "")
            )
        self.consumed, self.may_be_empty = 0, may_be_empty
        if isinstance(batches, list | tuple) and batches:
            # Validation data would otherwise be refused only after a whole epoch.
            self._read(1, batches[0])

    def batches(self, seed: int, epoch: int, first: int) -> Iterator[tuple[Samples, Chosen]]:
        batches, skipped = self.given, first
        if self.is_function:
            batches = batches(epoch) if _needs_argument(batches) else batches()
        elif self.is_continuous:
            skipped += epoch * (self.limit or 0) - self.consumed
        stop = None if self.limit is None else skipped + self.limit - first
        number = first
        for batch in itertools.islice(batches, skipped, stop):
            number += 1
            self.consumed = epoch * (self.limit or 0) + number
            yield self._read(number, batch), slice(None)
        if not (number or self.may_be_empty):
            raise ValueError(f"{self.name} must give batches, but had none for epoch {epoch + 1}")

    def count_updates(self, seed: int, epoch: int, window: int | None) -> int | None:
        known = [count for count in (self.limit, self._length()) if count is not None]
        return min(known, default=None) if window is None else None

    def describe(self) -> dict[str, Any]:
        return {"number of batches": self._length(), "steps_per_epoch": self.limit}

    def probe(self) -> Array:
        return np.empty((0, 2))

    def parts(self) -> Iterator[tuple[Samples, Array]]:
        if isinstance(self.given, list | tuple):
            for number, batch in enumerate(self.given[: self.limit], 1):
                samples = self._read(number, batch)
                yield samples, np.arange(samples.count)

    def _read(self, number: int, batch: object) -> Samples:
        name = f"batch {number} of {self.name}"
        return self.read(as_minibatch(name, batch), f"{name}: ")

    def _length(self) -> int | None:
        try:
            return len(self.given) if isinstance(self.given, Sized) else None
        except TypeError:
            # PyTorch's DataLoader over a stream has __len__, and it raises.
            return None


def _needs_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
