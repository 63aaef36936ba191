"""Small changes to JSON, arrays and bytes, which every format is made of."""

import copy
import json
import math
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

INTEGERS = [0, 1, -1, 2, 3, -2, 7, 1000, 2**28, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, -0.5, 1.0, 1 - 1e-12, 1e-300, 1e38, 1e300, math.inf, -math.inf, math.nan]
ODDITIES = [None, True, False, "", "x", "\0", "\ud800", 10**30, 10**400, [], {}, [[]], [None]]
DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u8", "?"]


def a_few(rng: Random) -> range:
    """Mostly one, since a file with many faults stops at its first."""
    return range(rng.choice([1, 1, 1, 1, 2, 2, 4]))


def places(node: Any) -> Iterator[tuple[Any, Any]]:
    """Every container in a JSON value, with each of its keys."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutate_json(value: Any, rng: Random, donor: Any = None) -> Any:
    """`donor` is another value of the format, whose parts may be grafted in."""
    root = [value]
    parent, key = rng.choice(list(places(root)))
    old, parts = parent[key], list(places([value, donor]))
    namesakes = [node[name] for node, name in parts if name == key]
    match rng.randrange(8):
        case 0 if parent is not root:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent.insert(key, copy.deepcopy(rng.choice(parent)))
        case 1 | 2:
            parent[key] = copy.deepcopy(rng.choice(namesakes))
        case 3:
            node, name = rng.choice(parts)
            if isinstance(old, dict) and isinstance(name, str):
                parent, key = old, name
            parent[key] = copy.deepcopy(node[name])
        case 4 | 5 if isinstance(old, bool):
            parent[key] = not old
        case 4 | 5 if isinstance(old, int):
            parent[key] = rng.choice([old - 1, old + 1, 2 * old, *INTEGERS])
        case 4 | 5 if isinstance(old, float):
            parent[key] = rng.choice(FLOATS)
        case _:
            parent[key] = copy.deepcopy(rng.choice(INTEGERS + FLOATS + 2 * ODDITIES))
    return root[0]


def mutate_array(array: np.ndarray, rng: Random) -> np.ndarray:
    array = np.array(array)
    match rng.randrange(6):
        case 0:
            return array.astype(rng.choice(DTYPES))
        case 1:
            return rng.choice([array.T, array.ravel(), array[None], np.array(array.sum())]).copy()
        case 2 if array.ndim:
            shape = list(array.shape)
            axis = rng.randrange(array.ndim)
            shape[axis] = rng.choice([0, 1, shape[axis] + 1, 2 * shape[axis], shape[axis] // 2])
            return np.resize(array, shape)
        case 3 if array.dtype.kind in "iu":
            array[...] = rng.choice([np.iinfo(array.dtype).min, np.iinfo(array.dtype).max])
        case _ if array.size:
            values = FLOATS if array.dtype.kind == "f" else INTEGERS
            array.flat[rng.randrange(array.size)] = np.array(rng.choice(values)).astype(array.dtype)
    return array


def mutate_arrays(arrays: dict[str, np.ndarray], rng: Random) -> None:
    if not arrays:
        return
    name, other = rng.choices(sorted(arrays), k=2)
    match rng.randrange(8):
        case 0:
            del arrays[name]
        case 1:
            arrays[name] = arrays[other]
        case 2:
            cut = rng.randrange(len(name) + 1)
            spliced = name[:cut] + rng.choice(["", ".", "0", "9" * 9, "_reverse", other[cut:]])
            arrays[spliced] = rng.choice([arrays.pop, arrays.get])(name)
        case _:
            arrays[name] = mutate_array(arrays[name], rng)


def mutate_bytes(content: bytes, rng: Random) -> bytes:
    data = bytearray(content)
    for _ in a_few(rng):
        at = rng.randrange(len(data) or 1)
        match rng.randrange(6):
            case 0:
                del data[at : at + rng.choice([1, 8, len(data)])]
            case 1:
                data[at:at] = rng.randbytes(rng.choice([1, 8]))
            case 2:
                data[at : at + 4] = rng.choice(INTEGERS).to_bytes(8, "little", signed=True)[:4]
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def mutate_safetensors(content: bytes, rng: Random) -> bytes:
    """Changes what the header says of the tensors, or any bytes."""
    if rng.random() < 0.3:
        return mutate_bytes(content, rng)
    end = 8 + int.from_bytes(content[:8], "little")
    header = dict(sorted(json.loads(content[8:end]).items()))
    if rng.random() < 0.3:
        # Another type in the same bytes, so that the sizes still add up.
        entry = rng.choice(list(header.values()))
        entry["dtype"], bits = rng.choice(
            [("BF16", 16), ("F16", 16), ("F8_E4M3", 8), ("BOOL", 8), ("C64", 64), ("F4", 4)]
        )
        start, stop = entry.get("data_offsets", (0, 0))
        entry["shape"] = [*entry.get("shape", [])[:1], 1]
        entry["shape"][-1] = (stop - start) * 8 // bits // (entry["shape"][0] or 1)
    else:
        header = mutate_json(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]
