"""Where Keras keeps a model: in live objects, HDF5 files and .keras archives.

Only JSON and arrays are read. Nothing that a file holds is unpickled or run.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checks import Array
from ..conversion import Unsupported, quote, reproducing, widen_bfloat16
from ..extras import require
from ..storage.atomic import as_path, check_regular

if TYPE_CHECKING:
    import zipfile

PACKAGES = ("keras", "tf_keras", "tensorflow")
# No real weights shrink by more than this, and a file that claims so is not unpacked.
MAX_COMPRESSION, SMALL_BYTES = 200, 1 << 20
CHUNK_RECORD_BYTES, HDF5_CACHE_BYTES = 4096, 4 << 20
# Deflate, shuffle and Fletcher's checksum are built into HDF5. Other filters load plugins.
BUILT_IN_FILTERS = {1, 2, 3}
ZIP = b"PK\x03\x04"
STORED_OR_DEFLATED = (0, 8)
VARIABLE = re.compile(r"(forward_layer/|backward_layer/)?(?:cell/)?vars/(\d+)")
NOT_A_LAYER = re.compile(r"(^|/)_?(optimizer|metrics|compile_metrics|seed_generators?)/")
# Where a .keras archive has the cells of a stack.
CELLS = "cell/cells"
# The names of a layer's weights, in the order in which Keras creates them.
ROLES = (
    *("embeddings", "kernel", "depthwise_kernel", "pointwise_kernel", "recurrent_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance"),
    *("lora_embeddings_a", "lora_embeddings_b", "lora_kernel_a", "lora_kernel_b"),
)


class Step(NamedTuple):
    """From a model or a wrapper to a layer in it."""

    # None for the layer that a wrapper holds.
    name: str | None
    # Its place in a .keras archive.
    key: str


Trail = tuple[Step, ...]


class Stored(NamedTuple):
    """A layer of a weights-only file."""

    # Unique only among the layers of one model, and a file may hold nested models.
    name: str
    # Its group in the file.
    place: str
    # Its class in snake case, if the file shows it.
    recorded_class: str | None
    trail: Trail


class Allowance:
    """The bytes that may be unpacked from a file, in all."""

    def __init__(self, size: int) -> None:
        self.size, self.left = size, max(MAX_COMPRESSION * size, SMALL_BYTES)

    def take(self, name: str, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise ValueError(f"{name!r} claims {count} bytes, too many for a file of {self.size}")


class Source:
    # None where the source does not record them.
    version: str | None = None
    backend: str | None = None
    entry: dict[str, Any] | None = None

    def weights(self, trail: Trail) -> list[Array]:
        """A layer's arrays in Keras's order, the forward direction's first."""
        raise NotImplementedError

    def is_same(self, first: Trail, other: Trail) -> bool:
        """Whether two layers of one name and class are one, whose weights `first` has."""
        return first == other

    def recorder(self, trail: Trail) -> Callable[[Any], dict[str, Any]]:
        """For a Lambda: from symbols like its inputs, to a model of what its function does."""
        raise Unsupported("the code in a file is never run, so import the live model")

    def named_layers(self) -> list[Stored]:
        """For a source without an architecture."""
        raise NotImplementedError

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version or "")[:3]))

    @property
    def state_hides_mask(self) -> bool:
        """Keras 3 hands a layer its input's mask only in a call with no other tensor."""
        return self.release >= (3,)

    def keeps_mask(self) -> bool | None:
        """Whether a mask goes on past a recurrent layer. In Keras 3.16.0 it does not."""
        return True if self.release < (3, 16) else False if self.release == (3, 16, 0) else None


class LiveSource(Source):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.package = sys.modules[_packages(model)[0]]
        # Keras 2 has TensorFlow's version, and in some releases no attribute of its own for it.
        self.version = getattr(self.package, "__version__", "2.15.0")
        self.backend = self.package.backend.backend() if self.release >= (3,) else None
        with reproducing(f"the {type(model).__name__} {model.name!r}"):
            self.weights(())
        self.entry = {"class_name": type(model).__name__, "config": model.get_config()}

    def _layer(self, trail: Trail) -> Any:
        layer = self.model
        for step in trail:
            _require_stock(layer)
            if step.key.startswith(CELLS):
                layer = next(cell for cell in layer.cell.cells if cell.name == step.name)
            elif type(layer).__name__ == "MultiHeadAttention":
                layer = getattr(layer, f"_{step.key}")
            else:
                layer = layer.layer if step.name is None else layer.get_layer(step.name)
        _require_stock(layer)
        return layer

    def is_same(self, first: Trail, other: Trail) -> bool:
        return self._layer(first) is self._layer(other)

    def weights(self, trail: Trail) -> list[Array]:
        layer = self._layer(trail)
        if hasattr(layer, "forward_layer"):
            arrays = [*layer.forward_layer.get_weights(), *layer.backward_layer.get_weights()]
        else:
            arrays = [] if hasattr(layer, "layers") else layer.get_weights()
        return [a.astype(np.float32) if a.dtype.name == "bfloat16" else a for a in arrays]

    def recorder(self, trail: Trail) -> Callable[[Any], dict[str, Any]]:
        layer = self._layer(trail)
        if {"mask", "training"} & inspect.signature(layer.function).parameters.keys():
            raise Unsupported("its function must take neither mask nor training")

        def placeholder(x: Any) -> Any:
            return self.package.Input(x.shape[1:], dtype=layer.compute_dtype)

        def record(given: Any) -> dict[str, Any]:
            inputs = [*map(placeholder, given)] if isinstance(given, list) else placeholder(given)
            try:
                model = self.package.Model(inputs, layer.function(inputs, **layer.arguments or {}))
            except Exception as error:  # The user's own code may fail in any way.
                cause = " ".join(str(error).split())
                raise Unsupported(f"its function must run on Keras's symbols: {cause}") from error
            return {"class_name": "Functional", "config": model.get_config()}

        return record

    def keeps_mask(self) -> bool:
        return self.release < (3,) or self.package.layers.SimpleRNN(1, name="_").supports_masking


class FileSource(Source):
    def __init__(self, file: Any, allowance: Allowance) -> None:
        self.allowance = allowance
        self.arrays: dict[str, Any] = {}
        self.groups: dict[str, Any] = {"": file}

        def note(path: str, item: Any) -> None:
            # Keras 2.13 used another name for the layers, and on Windows backslashes.
            path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
            (self.arrays if hasattr(item, "shape") else self.groups)[path] = item

        # This follows no soft or external link, and nothing is looked up in any other way.
        file.visititems(note)

    def _read(self, path: str) -> Array:
        if path not in self.arrays:
            raise ValueError(f"the file lacks the weight {path!r}, or has only a link to it")
        dataset = self.arrays[path]
        plist = dataset.id.get_create_plist()
        filters = {plist.get_filter(index)[0] for index in range(plist.get_nfilters())}
        is_plain = len(filters & BUILT_IN_FILTERS) == plist.get_nfilters()
        if dataset.is_virtual or dataset.external or not is_plain:
            raise ValueError(f"the weight {path!r} needs another file or an HDF5 plugin")
        # HDF5 has no bfloat16, so Keras stores it as two opaque bytes.
        is_bfloat16 = dataset.dtype == np.dtype("V2")
        is_count = dataset.dtype.kind == "i" and not dataset.shape
        if dataset.dtype.kind != "f" and not is_bfloat16 and not is_count:
            raise Unsupported(f"{path!r} must hold floating-point numbers, got {dataset.dtype}")
        if dataset.nbytes and not dataset.id.get_storage_size():
            raise ValueError(f"{path!r} claims {dataset.nbytes} bytes, but the file has 0 for it")
        # HDF5 unpacks whole chunks, and keeps a record of each.
        chunk = dataset.chunks or ()
        count = math.prod(-(-n // size) for n, size in zip(dataset.shape, chunk, strict=False))
        unpacked = count * (math.prod(chunk) * dataset.dtype.itemsize + CHUNK_RECORD_BYTES)
        self.allowance.take(path, max(dataset.nbytes, unpacked))
        array = np.asarray(dataset[()])
        return widen_bfloat16(array.view("<u2")) if is_bfloat16 else array


class LegacySource(FileSource):
    """An .h5 file, which lists each layer's weights by name."""

    def __init__(self, file: Any, allowance: Allowance) -> None:
        super().__init__(file, allowance)
        self.root = "model_weights/" if "model_weights" in self.groups else ""
        if "keras_version" in file.attrs:
            self.version = _text(file.attrs["keras_version"])
        if "backend" in file.attrs:
            self.backend = _text(file.attrs["backend"])
        if "model_config" in file.attrs:
            self.entry = json.loads(file.attrs["model_config"])

    def _paths(self, trail: Trail) -> list[str]:
        group = f"{self.root}{trail[0].name}"
        names = _listed(self.groups[group], "weight_names") if group in self.groups else []
        steps = [step.name for step in trail[1:] if step.name is not None]
        for count, step in enumerate(steps, 1):
            inside = [name for name in names if step in name.split("/")]
            # A nested functional model has no part in the names of its weights.
            names = inside if inside or count == len(steps) else names
        return [f"{group}/{name}" for name in names]

    def weights(self, trail: Trail) -> list[Array]:
        return [self._read(path) for path in _in_order(self._paths(trail))]

    def named_layers(self) -> list[Stored]:
        found = []
        for name in _listed(self.groups[self.root[:-1]], "layer_names"):
            if paths := self._paths(trail := (Step(name, ""),)):
                known = {"embeddings": "embedding", "kernel": "dense"}.get(_role(paths[0]))
                found.append(Stored(name, name, None if paths[1:] else known, trail))
        return found


class VariablesSource(FileSource):
    """A .weights.h5 file, alone or from an archive, which numbers layers by their class."""

    def weights(self, trail: Trail) -> list[Array]:
        return [self._read(path) for path in self._paths(trail)]

    def is_same(self, first: Trail, other: Trail) -> bool:
        """A shared layer is stored just once."""
        return first == other or (self._is_stored(first) and not self._is_stored(other))

    def _is_stored(self, trail: Trail) -> bool:
        return "/".join(step.key for step in trail) in self.groups

    def _paths(self, trail: Trail) -> list[str]:
        prefix = "".join(f"{step.key}/" for step in trail)
        found = [
            (match[1] == "backward_layer/", int(match[2]), path)
            for path in self.arrays
            if path.startswith(prefix) and (match := VARIABLE.fullmatch(path, len(prefix)))
        ]
        return [path for *_, path in sorted(found)]

    def named_layers(self) -> list[Stored]:
        keys = dict.fromkeys(
            path[: match.start()].rstrip("/")
            for path in self.arrays
            if (match := VARIABLE.search(path)) and not NOT_A_LAYER.search(path)
        )
        # How many layers with weights each group holds.
        counts = collections.Counter(
            key[: slash.start()] for key in keys for slash in re.finditer("/|$", key)
        )
        found = []
        for key in keys:
            # A layer that is alone in a wrapper goes by the wrapper's name.
            place = key.removesuffix("/layer") if counts[key.removesuffix("/layer")] == 1 else key
            group = self.groups.get(f"{place}/vars")
            name = group is not None and group.attrs.get("name")
            # In a model's list of layers a group is named after a class, elsewhere an attribute.
            listed = re.search(r"(?:^|/)layers/([^/]+?)(?:_\d+)?$", place)
            known = listed[1] if listed and listed[1] != "time_distributed" else None
            # Older files have no names but the keys.
            name = _text(name or place.removeprefix("layers/"))
            found.append(Stored(name, place, known, (Step(None, key),)))
        return found


def _require_stock(layer: Any) -> None:
    """A config may give a custom class or function by its bare name, which can be a stock one."""
    kind = layer if inspect.isfunction(layer) else type(layer)
    if kind.__module__.partition(".")[0] not in PACKAGES:
        raise Unsupported(f"{kind.__module__}.{kind.__name__} is not one of Keras's own")
    for name in ("forward_layer", "backward_layer", "cell", "activation", "recurrent_activation"):
        if (part := getattr(layer, name, None)) is not None:
            _require_stock(part)


def _role(path: str) -> str:
    """A weight's name, without the numbers that TensorFlow adds."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", path.rpartition("/")[2])


def _in_order(paths: list[str]) -> list[str]:
    """Keras's order for the weights of an .h5 file, which lists frozen ones last."""
    cells: dict[str, list[str]] = {}
    for path in paths:
        cells.setdefault(path.rpartition("/")[0], []).append(path)
    groups = list(cells)
    if len(groups) > 1:
        shared = set.intersection(*(set(group.split("/")) for group in groups))
        forward = [
            group
            for group in groups
            if any(name.startswith("forward_") for name in set(group.split("/")) - shared)
        ]
        if len(groups) > 2 or len(forward) != 1:
            raise Unsupported(
                f"its weights must be one layer's, or a forward and a backward layer's, got "
                f"{quote(groups)}. Save the model as a .keras file"
            )
        groups.sort(key=lambda group: group not in forward)
    for own in cells.values():
        if len(set(map(_role, own)).intersection(ROLES)) == len(own):
            own.sort(key=lambda path: ROLES.index(_role(path)))
    return [path for group in groups for path in cells[group]]


def _packages(model: Any) -> list[str]:
    roots = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    return [root for root in roots if root in PACKAGES]


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _listed(group: Any, name: str) -> list[str]:
    """Keras splits a long list over the attributes name0, name1..."""
    keys = [key for key in group.attrs if re.fullmatch(rf"{name}\d*", key)]
    keys.sort(key=lambda key: (len(key), key))
    return [_text(item) for key in keys for item in group.attrs[key]]


def _open_hdf5(h5py: Any, handle: Any) -> Any:
    # HDF5 crashes if there is no room for its caches, where this raises MemoryError.
    np.empty(HDF5_CACHE_BYTES, np.uint8)
    return h5py.File(handle, "r")


def _member(archive: zipfile.ZipFile, name: str, allowance: Allowance) -> bytes:
    """Python unpacks only deflated data within a bound, whatever size it claims."""
    entry = archive.getinfo(name)
    if entry.compress_type not in STORED_OR_DEFLATED:
        raise ValueError(f"{name!r} must be stored or deflated, got method {entry.compress_type}")
    allowance.take(name, entry.file_size)
    with archive.open(entry) as member:
        return member.read(entry.file_size)


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Source]:
    if _packages(source) and hasattr(source, "get_config"):
        yield LiveSource(source)
        return
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "source must be a Keras layer or model, or the path of a .keras or .h5 file, "
            f"got {type(source).__name__}"
        )
    h5py, path = require("h5py", "keras", "from_keras"), as_path(source)
    if os.path.isdir(path):
        raise ValueError(
            f"{path} is a folder, and a SavedModel is not read; load it in Keras, and save it as "
            "a .keras or .h5 file"
        )
    allowance = Allowance(check_regular(path).st_size)
    with open(path, "rb") as handle:
        try:
            # Before version 2.13, a name that ended in .keras got an HDF5 file too.
            # HDF5 also looks at later offsets, where an archive may happen to have its weights.
            if not handle.peek(len(ZIP)).startswith(ZIP) and h5py.is_hdf5(path):
                with _open_hdf5(h5py, handle) as file:
                    legacy = any(key.startswith(("layer_names", "model_c")) for key in file.attrs)
                    yield (LegacySource if legacy else VariablesSource)(file, allowance)
                return
            import zipfile  # Slow to import, and only .keras files need it.

            with zipfile.ZipFile(handle) as archive:
                config, metadata, weights = (
                    _member(archive, name, allowance)
                    for name in ("config.json", "metadata.json", "model.weights.h5")
                )
            with _open_hdf5(h5py, io.BytesIO(weights)) as file:
                found = VariablesSource(file, allowance)
                found.entry = json.loads(config)
                found.version = str(json.loads(metadata)["keras_version"])
                yield found
        except Exception as error:
            if type(error) in (ValueError, Unsupported) or isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"source must be a .keras or .h5 file, and {path!r} is not one or is damaged: "
                f"{error!r:.200}"
            ) from error
