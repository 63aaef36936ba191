"""`fit` and `evaluate`: from their arguments to the parts of the loop."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..checks import as_generator, check_count, check_flag, check_number
from ..graph.batches import read_precision
from ..layers import Graph, ImportedGraph, Layer, Sequential
from ..layers.base import Seed, check_model
from ..optimizers import Adam, Optimizer
from .batches import Minibatch, as_minibatch
from .callbacks import Callback, EachEpoch
from .checkpoints import Checkpoints
from .imported import ImportedTrainee
from .loop import History, Position, Run, as_text
from .metrics import Metrics
from .mpi import as_ranks
from .objective import Losses, Objective
from .progress import ProgressBar
from .ranks import Ranks
from .sources import ArraySource, IterableSource, Source
from .sweep import Sweep
from .trainees import GraphTrainee, Trainee

BATCH_SIZE = 32


def fit(
    model: Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Losses = "mse",
    loss_weights: Mapping[str, float] | Sequence[float] | None = None,
    metrics: Metrics | Mapping[str, Metrics] | None = None,
    optimizer: Optimizer | None = None,
    epochs: int = 1,
    batch_size: int | None = None,
    lengths: Any = None,
    sample_weight: Any = None,
    resets: Any = None,
    target_lengths: Any = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    shuffle: bool | None = None,
    bucket: bool = False,
    steps_per_epoch: int | None = None,
    seed: Seed = None,
    frozen: Any = (),
    truncate: int | None = None,
    stateful: bool = False,
    checkpoint: bool | int = False,
    precision: str | None = None,
    callbacks: Iterable[Callback | Callable[[Run, dict[str, float]], object]] | None = (),
    checkpoint_path: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
    comm: Any = None,
) -> History:
    """Train `model` in place. Returns "loss", "val_loss", "lr" and "seconds", a list by epoch each.

    For a `Graph` with several inputs, `x` is a dict by name, and `lengths` may be. With several
    outputs `y` is one, and `loss`, `metrics`, `sample_weight` and `target_lengths` may be.

    x: (samples, time, features), with the first two swapped for a time-major model, or a list of
        (time, features) sequences. Without `y`: an iterable of batches, or a function that returns
        one (given the epoch's number, if it takes an argument). A batch is (x, y), (x, y, lengths),
        a `Minibatch` or a dict of its fields.
    y: a target for each step, laid out like x, or for each sample if the model pools. For a
        `Seq2Seq`, or a loss that takes `target_lengths`, such as "ctc": a list of sequences of
        their own lengths, or (samples, longest) in either layout, with `target_lengths`.
    loss: a name from `lstmfast.losses`, or a function like those. For a model that ends in a
        `CRF`, "cross_entropy" is that of whole paths, and trains the CRF too.
    loss_weights: the factor of each output's loss in the total, 1 by default.
    metrics: "accuracy", "rmse", names of losses, or functions of (outputs, targets). The history
        gets each under its name, and after its output's name where several have a loss.
    optimizer: `Adam(model)` by default.
    batch_size: 32 by default.
    sample_weight: one for each sample, or for each target.
    validation_data: all its samples in one of the forms of a batch, or an iterable of batches.
    validation_split: the share of the samples to validate on instead: the last, before shuffling.
    shuffle: on by default, unless `stateful`.
    bucket: puts sequences of similar length in the same batch.
    steps_per_epoch: the most batches in an epoch. An iterator then goes on where it left off.
    seed: of the shuffling and the dropout.
    frozen: layers, their indices, or names of parameters, that are not to be trained.
    truncate: update after each window of this many steps, and carry the state to the next. A model
        that pools or runs in reverse gets one update a batch, with the gradient cut at the windows.
    stateful: each row of a batch starts from the state in which that row of the last batch ended.
    checkpoint: recompute activations in backward to save memory, as in `Layer.forward`.
    precision: "mixed" takes the large products of training in 16 bits, as in `Layer.forward`.
    callbacks: `Callback` objects, or functions of (run, logs) to call after each epoch.
    checkpoint_path: a file to resume from if it exists, and to save the run to after each epoch and
        each `checkpoint_every` updates.
    comm: an mpi4py communicator, such as `MPI.COMM_WORLD`. Each of its ranks passes its own part of
        the data, and each update is that of their batches joined. All start from rank 0's weights
        and end with the same weights and history. Rank 0 alone shows progress and writes.

    A loss or gradient that is not finite raises FloatingPointError before it reaches the weights.
    After that or a KeyboardInterrupt, the model holds the weights of the last whole update.

    >>> from lstmfast import GRU, Dense
    >>> model = Sequential(GRU(1, 8, return_sequences=False, seed=0), Dense(8, 1, seed=0))
    >>> x = np.random.default_rng(0).standard_normal((256, 10, 1))
    >>> history = fit(model, x, x.mean(axis=1), epochs=5, seed=0, progress=False)
    >>> history["loss"][-1] < history["loss"][0]
    True
    """
    with as_ranks(comm) as ranks:
        sweep = _sweep(model, truncate, stateful, loss, loss_weights, metrics)
        epochs = check_count("epochs", epochs, 0)
        if stateful and (shuffle or bucket):
            raise ValueError(
                "stateful needs the batches in order, so shuffle and bucket must be off"
            )
        if checkpoint_every is not None and checkpoint_path is None:
            raise ValueError("checkpoint_every needs a checkpoint_path")
        if not isinstance(checkpoint, bool | int | np.integer):
            raise TypeError(
                f"checkpoint must be a flag or a number of steps to recompute, got {checkpoint!r}; "
                "a file to resume from goes in checkpoint_path"
            )
        read_precision(precision, model.dtype)
        if y is not None and shuffle is None:
            shuffle = not stateful
        data = Minibatch(x, y, lengths, sample_weight, resets, target_lengths)
        limit = _optional_count("steps_per_epoch", steps_per_epoch)
        every = _optional_count("checkpoint_every", checkpoint_every)
        source = _source(sweep, ranks, data, batch_size, shuffle, bucket, limit, epochs)
        validation: Source | None
        if check_number("validation_split", validation_split, minimum=0, below=1):
            if validation_data is not None or y is None:
                raise ValueError("validation_split needs arrays x and y, and no validation_data")
            source, validation = _split(source, validation_split)
        else:
            validation = _validation(sweep, ranks, validation_data, batch_size, epochs)
        bar = ProgressBar()
        run = Run(
            _optimizer(model, optimizer),
            sweep,
            source,
            validation,
            epochs,
            _frozen_names(model, () if frozen is None else frozen),
            checkpoint,
            precision,
            [
                *_callbacks(() if callbacks is None else callbacks),
                *([bar] if check_flag("progress", progress) and not ranks.rank else []),
            ],
            # Each rank shuffles and drops out in its own way.
            Position(int(as_generator("seed", seed).integers(2**63)) + ranks.rank),
            ranks,
        )
        if ranks.size > 1:
            has_path = checkpoint_path is not None
            run.align_ranks({"use of checkpoint_path": has_path, "checkpoint_every": every})
        for callback in run.callbacks:
            callback.on_start(run)
        checkpoints = None
        if checkpoint_path is not None:
            checkpoints = Checkpoints(run, checkpoint_path, every, seed)
            checkpoints.resume()
        try:
            run.train(checkpoints.save if checkpoints else lambda _: None)
        finally:
            bar.close()
    return run.history


def evaluate(
    model: Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Losses = "mse",
    loss_weights: Mapping[str, float] | Sequence[float] | None = None,
    metrics: Metrics | Mapping[str, Metrics] | None = None,
    batch_size: int | None = None,
    lengths: Any = None,
    sample_weight: Any = None,
    resets: Any = None,
    target_lengths: Any = None,
    truncate: int | None = None,
    stateful: bool = False,
    comm: Any = None,
) -> Any:
    """The mean loss over all the data, without dropout. The arguments are those of `fit`.

    With `metrics`, which may be empty, it gives a dict with the names of `fit`'s history.

    >>> from lstmfast import Dense
    >>> evaluate(Dense(1, 1, bias=False), [[0.0], [0.0]], [[1.0], [3.0]])
    5.0
    """
    with as_ranks(comm) as ranks:
        sweep = _sweep(model, truncate, stateful, loss, loss_weights, metrics)
        data = Minibatch(x, y, lengths, sample_weight, resets, target_lengths)
        source = _source(sweep, ranks, data, batch_size)
        if ranks.size > 1:
            ranks.require_same(as_text({"model": model, **sweep.objective.settings()}))
        figures = sweep.measure(source, ranks)
        return figures["loss"] if metrics is None else figures


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)


def _trainee(model: Layer) -> Trainee:
    if isinstance(model, ImportedGraph):
        return ImportedTrainee(model)
    return GraphTrainee(model) if isinstance(model, Graph) else Trainee(model)


def _sweep(model: Layer, truncate: int | None, stateful: bool, *scoring: Any) -> Sweep:
    trainee = _trainee(check_model(model))
    truncate = _optional_count("truncate", truncate)
    return Sweep(trainee, Objective(trainee, *scoring), truncate, check_flag("stateful", stateful))


def _source(
    sweep: Sweep,
    ranks: Ranks,
    data: Minibatch,
    batch_size: int | None,
    shuffle: bool | None = None,
    bucket: bool = False,
    limit: int | None = None,
    epochs: int = 1,
    prefix: str = "",
) -> Source:
    shuffle = shuffle is not None and check_flag("shuffle", shuffle)
    bucket = check_flag("bucket", bucket)
    if data.y is not None:
        size = _optional_count("batch_size", batch_size) or BATCH_SIZE
        # An empty list has no shape to check.
        is_empty_list = isinstance(data.x, list | tuple) and not data.x
        if ranks.size > 1 and is_empty_list and not len(data.y):
            return _no_batches(sweep)
        samples = sweep.read(data, prefix)
        if ranks.size > 1 and not samples.count:
            return _no_batches(sweep)
        return ArraySource(samples, size, shuffle, bucket, limit)
    source = IterableSource(sweep.read, "x", data.x, limit, epochs, ranks.size > 1)
    options = {"batch_size": batch_size, "shuffle": shuffle or None, "bucket": bucket or None}
    for name, value in (data._asdict() | options).items():
        if name != "x" and value is not None:
            raise ValueError(f"{name} applies to arrays x and y, not to ready-made batches")
    return source


def _split(source: Source, share: float) -> tuple[Source, Source]:
    """Those for training, and those for validation."""
    if not isinstance(source, ArraySource):
        # This rank has no part of the data.
        return source, source
    samples, size = source.samples, source.batch_size
    if not 0 < (kept := math.floor(samples.count * (1 - share) + 1e-9)) < samples.count:
        raise ValueError(
            f"validation_split must leave samples on both sides, got {share} of {samples.count}"
        )
    held_out = samples.part(slice(kept, None))
    held_out.prefix = "validation_split's "
    training = ArraySource(
        samples.part(slice(kept)), size, source.shuffle, source.bucket, source.limit
    )
    return training, ArraySource(held_out, size, False, False, None)


def _no_batches(sweep: Sweep) -> Source:
    """For a rank that has no part of the data."""
    return IterableSource(sweep.read, "x", [], None, 1, may_be_empty=True)


def _validation(
    sweep: Sweep, ranks: Ranks, data: Any, batch_size: int | None, epochs: int
) -> Source | None:
    any_has_data = any(ranks.share(data is not None))
    if data is None:
        return _no_batches(sweep) if any_has_data else None
    # No batch is an array, so a list that starts with one is [x, y].
    lists_arrays = isinstance(data, list) and data and hasattr(data[0], "__array__")
    if not (isinstance(data, tuple | Mapping) or lists_arrays):
        return IterableSource(sweep.read, "validation_data", data, None, epochs, ranks.size > 1)
    arrays = as_minibatch("validation_data", data)
    return _source(sweep, ranks, arrays, batch_size, prefix="validation_data's ")


def _optimizer(model: Layer, optimizer: Optimizer | None) -> Optimizer:
    if optimizer is None:
        return Adam(model)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be like Adam(model) or SGD(model), got {optimizer!r:.80}")
    if optimizer.model is not model:
        raise ValueError("optimizer is bound to another model; make one for this model")
    return optimizer


def _callbacks(given: Any) -> list[Callback]:
    callbacks = []
    for item in given if isinstance(given, Iterable) else [given]:
        if isinstance(item, type) or not (isinstance(item, Callback) or callable(item)):
            raise TypeError(f"callbacks must be Callback objects or functions, got {item!r:.80}")
        callbacks.append(item if isinstance(item, Callback) else EachEpoch(item))
    return callbacks


def _frozen_names(model: Layer, frozen: Any) -> frozenset[str]:
    names = list(model.parameters())
    chosen: set[str] = set()
    for item in [frozen] if isinstance(frozen, str | int | Layer) else frozen:
        if isinstance(item, int | np.integer) and isinstance(model, Sequential):
            item = model[check_count("frozen", item, -len(model), len(model) - 1)]
        if isinstance(item, Layer):
            leaves = [leaf for _, leaf in item._leaves()]
            prefixes = tuple(prefix for prefix, leaf in model._leaves() if leaf in leaves)
            found = [name for name in names if name.startswith(prefixes)]
        else:
            prefixes = ()
            found = [name for name in names if f"{name}.".startswith(f"{item}.")]
        if not (found or prefixes):
            raise ValueError(
                f"frozen must hold layers of the model, their indices, or names from {names}, "
                f"got {item!r:.80}"
            )
        chosen.update(found)
    if len(chosen) == len(names):
        raise ValueError("frozen must leave something to train, got every parameter")
    return frozenset(chosen)
