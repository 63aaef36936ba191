"""Where Keras keeps a model: in live objects, HDF5 files and .keras archives.

Only JSON and arrays are read. Nothing that a file holds is unpickled or run.
"""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checks import Array
from ..conversion import Unsupported, reproducing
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
STORED_OR_DEFLATED = (0, 8)
VARIABLE = re.compile(r"(forward_layer/|backward_layer/)?(?:cell/)?vars/(\d+)")


class Step(NamedTuple):
    """From a model or a wrapper to a layer in it."""

    # None for the layer that a wrapper holds.
    name: str | None
    # Its place in a .keras archive.
    key: str


Trail = tuple[Step, ...]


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
    entry: dict[str, Any] | None = None

    def weights(self, trail: Trail) -> list[Array]:
        """A layer's arrays in Keras's order, the forward direction's first."""
        raise NotImplementedError

    def named_layers(self) -> dict[str, Trail]:
        """For a source without an architecture."""
        raise NotImplementedError

    def is_embedding(self, trail: Trail) -> bool:
        raise NotImplementedError

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version or "")[:3]))

    def keeps_mask(self) -> bool | None:
        """Whether a mask goes on past a recurrent layer. In Keras 3.16.0 it does not."""
        return True if self.release < (3, 16) else False if self.release == (3, 16, 0) else None


class LiveSource(Source):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.package = sys.modules[_packages(model)[0]]
        # Keras 2 has TensorFlow's version, and in some releases no attribute of its own for it.
        self.version = getattr(self.package, "__version__", "2.15.0")
        with reproducing(f"the {type(model).__name__} {model.name!r}"):
            self.weights(())
        self.entry = {"class_name": type(model).__name__, "config": model.get_config()}

    def weights(self, trail: Trail) -> list[Array]:
        layer = self.model
        for step in trail:
            layer = layer.layer if step.name is None else layer.get_layer(step.name)
        parts = ("forward_layer", "backward_layer", "cell")
        for part in (layer, *(getattr(layer, name, layer) for name in parts)):
            if type(part).__module__.partition(".")[0] not in PACKAGES:
                raise Unsupported(f"{type(part).__name__} is not one of Keras's own classes")
        if hasattr(layer, "forward_layer"):
            return [*layer.forward_layer.get_weights(), *layer.backward_layer.get_weights()]
        return [] if hasattr(layer, "layers") else list(layer.get_weights())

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
        if dataset.dtype.kind != "f":
            raise Unsupported(f"{path!r} must hold floating-point numbers, got {dataset.dtype}")
        if dataset.nbytes and not dataset.id.get_storage_size():
            raise ValueError(f"{path!r} claims {dataset.nbytes} bytes, but the file has 0 for it")
        # HDF5 unpacks whole chunks, and keeps a record of each.
        chunk = dataset.chunks or ()
        count = math.prod(-(-n // size) for n, size in zip(dataset.shape, chunk, strict=False))
        unpacked = count * (math.prod(chunk) * dataset.dtype.itemsize + CHUNK_RECORD_BYTES)
        self.allowance.take(path, max(dataset.nbytes, unpacked))
        return np.asarray(dataset[()])


class LegacySource(FileSource):
    """An .h5 file, which lists each layer's weights by name."""

    def __init__(self, file: Any, allowance: Allowance) -> None:
        super().__init__(file, allowance)
        self.root = "model_weights/" if "model_weights" in self.groups else ""
        if "keras_version" in file.attrs:
            self.version = _text(file.attrs["keras_version"])
        if "model_config" in file.attrs:
            self.entry = json.loads(file.attrs["model_config"])

    def _paths(self, trail: Trail) -> list[str]:
        group = f"{self.root}{trail[0].name}"
        names = _listed(self.groups[group], "weight_names") if group in self.groups else []
        for step in trail[1:]:
            names = [name for name in names if step.name in (None, *name.split("/"))]
        # Frozen weights are listed last, even those of the forward direction.
        names.sort(key=lambda name: "/backward_" in name)
        return [f"{group}/{name}" for name in names]

    def weights(self, trail: Trail) -> list[Array]:
        return [self._read(path) for path in self._paths(trail)]

    def named_layers(self) -> dict[str, Trail]:
        names = _listed(self.groups[self.root[:-1]], "layer_names")
        trails: dict[str, Trail] = {name: (Step(name, ""),) for name in names}
        return {name: trail for name, trail in trails.items() if self._paths(trail)}

    def is_embedding(self, trail: Trail) -> bool:
        return "embeddings" in self._paths(trail)[0].rpartition("/")[2]


class VariablesSource(FileSource):
    """A .weights.h5 file, alone or from an archive, which numbers layers by their class."""

    def weights(self, trail: Trail) -> list[Array]:
        prefix = "".join(f"{step.key}/" for step in trail)
        found = [
            (match[1] == "backward_layer/", int(match[2]), path)
            for path in self.arrays
            if path.startswith(prefix) and (match := VARIABLE.fullmatch(path, len(prefix)))
        ]
        return [self._read(path) for *_, path in sorted(found)]

    def named_layers(self) -> dict[str, Trail]:
        found: dict[str, Trail] = {}
        for path in self.arrays:
            if (match := VARIABLE.search(path)) and not re.search("optimizer|metrics|seed_", path):
                key = path[: match.start()].rstrip("/")
                # Older files have no names but the keys. A wrapped layer goes by its wrapper's.
                owner = key.removesuffix("/layer")
                group = self.groups.get(f"{owner}/vars")
                name = group is not None and group.attrs.get("name")
                found[_text(name or owner.removeprefix("layers/"))] = (Step(None, key),)
        return found

    def is_embedding(self, trail: Trail) -> bool:
        return trail[0].key.rpartition("/")[2].startswith("embedding")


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
    allowance = Allowance(check_regular(path).st_size)
    with open(path, "rb") as handle:
        try:
            # Before version 2.13, a name that ended in .keras got an HDF5 file too.
            if h5py.is_hdf5(path):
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
