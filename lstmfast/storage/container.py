"""A safetensors file whose one metadata entry holds a version, a kind, a checksum and JSON."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors

from ..checks import Array, as_numbers
from .atomic import FilePath, as_path, check_regular, replace_file

FORMAT_VERSION = 1
METADATA_KEY = "lstmfast"
# The most that safetensors reads.
MAX_HEADER_BYTES = 100_000_000

# What people pass by mistake, by its first bytes.
LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras file",
    b"\x89HDF": "an HDF5 file, such as a Keras file",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer, and the file itself was not fetched",
}


def write_file(path: FilePath, kind: str, description: Any, arrays: Mapping[str, Any]) -> None:
    """Atomically write a `description` that JSON can hold, and arrays of real numbers by name.

    `kind`, such as "model" or "checkpoint", must be given again to read the file.
    """
    plain = {name: _plain_array(name, array) for name, array in arrays.items()}
    envelope = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "crc32": _checksum(kind, description, plain),
        "description": description,
    }
    replace_file(path, *_pieces(plain, json.dumps(envelope)))


def read_file(path: FilePath, kind: str) -> tuple[Any, dict[str, Array]]:
    """The description and arrays that `write_file` wrote, or a ValueError that says why not."""
    path = as_path(path)
    size = check_regular(path).st_size
    with open(path, "rb") as start:
        signature = start.read(32)
    try:
        # This checks every size that the header claims against the file, before it allocates.
        # A memory map would crash the process if someone overwrote the file meanwhile.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            envelope = _read_envelope(file.metadata() or {})
            names = file.keys()
            arrays = {name: _read_array(file, name) for name in names}
        found, description = envelope.get("kind"), envelope.get("description")
        if envelope.get("crc32") != _checksum(found, description, arrays):
            raise ValueError("it is damaged: its content does not match its checksum")
        if found != kind:
            raise ValueError(f"it holds a {found!s:.40}, not a {kind}")
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: {_diagnose(signature, size, error)}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return description, arrays


def _pieces(arrays: Mapping[str, Array], metadata: str) -> list[bytes | memoryview]:
    """The library's writer copies the arrays twice, and ends the process if it lacks the room."""
    header: dict[str, Any] = {"__metadata__": {METADATA_KEY: metadata}}
    # Widest first, so that every array is aligned.
    names, end = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)), 0
    for name in names:
        array = arrays[name]
        code = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {
            "dtype": code,
            "shape": array.shape,
            "data_offsets": (end, end := end + array.nbytes),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"a file's description must be at most {MAX_HEADER_BYTES} bytes, got {len(text)}"
        )
    return [len(text).to_bytes(8, "little"), text, *(arrays[name].data for name in names)]


def _plain_array(name: str, value: object) -> Array:
    array = as_numbers(name, value)
    if array.itemsize > 8:
        raise TypeError(f"{name} must have at most 64 bits to be saved, got {array.dtype}")
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _checksum(kind: object, description: object, arrays: Mapping[str, Array]) -> int:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in names]
    checksum = zlib.crc32(json.dumps([kind, description, layout]).encode())
    for name in names:
        checksum = zlib.crc32(arrays[name].data, checksum)
    return checksum


def _read_envelope(metadata: Mapping[str, str]) -> dict[str, Any]:
    if METADATA_KEY not in metadata:
        raise ValueError(
            "it is a safetensors file without lstmfast's description, "
            "so another program wrote it or it is damaged"
        )
    try:
        envelope: dict[str, Any] = json.loads(metadata[METADATA_KEY])
        version = envelope["format_version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("it is damaged: its description is unreadable") from None
    if type(version) is not int or version < 1:
        raise ValueError(f"it is damaged: its format version is {version!r:.40}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has the newer format version {version}, and this lstmfast reads up to "
            f"{FORMAT_VERSION}: upgrade lstmfast"
        )
    return envelope


def _read_array(file: Any, name: str) -> Array:
    try:
        return as_numbers(name, file.get_tensor(name))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged: array {name!r:.80} is unreadable ({error})") from None


def _diagnose(signature: bytes, size: int, error: Exception) -> str:
    if size == 0:
        return "it is empty"
    for start, what in LOOKALIKES.items():
        if signature.startswith(start):
            return f"it is {what}"
    if signature[8:9] != b"{":
        return "it is not a safetensors file, or its start is damaged"
    return f"it is damaged or truncated: its header does not describe its {size} bytes ({error})"
