"""The one place where arguments become clean values, or errors that name the cause."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._lists import pad_alike

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Choice = TypeVar("Choice")

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
PLAIN_TYPES = {bool, int, float, np.int32, np.int64, np.float32, np.float64, np.ndarray}
# What code raises when a file gives it values of another form than it expects.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def as_numbers(name: str, value: object) -> Array:
    """Any array-like of booleans, integers or floats, in the dtype that it came in."""
    try:
        array = np.asarray(value if type(value) is np.ndarray else _readable(value))
    except (ValueError, TypeError, RuntimeError) as error:
        cause = _lone_value_among_sequences(name, value) or error
        raise ValueError(f"{name} must be a rectangular array of real numbers: {cause}") from error
    if array.dtype.kind not in "fiub":
        came = f"dtype {array.dtype}" if array.ndim else f"{type(value).__name__} {value!r:.60}"
        if array.ndim == 1 and array.size and isinstance(array[0], list | np.ndarray):
            came += "; pass a column of sequences as list(column)"
        raise TypeError(f"{name} must hold real numbers, got {came}")
    return array


def _lone_value_among_sequences(name: str, value: object) -> str | None:
    """Names it, such as the None of a file that failed to load. NumPy gives only a shape."""
    if not isinstance(value, list | tuple):
        return None
    is_lone = [item is None or isinstance(item, numbers.Number) for item in value]
    if all(is_lone) or not any(is_lone):
        return None
    index = is_lone.index(True)
    return f"{name}[{index}] is {value[index]}, where others are sequences"


def _readable(value: Any) -> Any:
    """Deals with what NumPy would refuse or misread, at any depth of lists."""
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= PLAIN_TYPES else list(map(_readable, value))
    kind = type(value)
    if hasattr(kind, "mask") and np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError("it has masked values; fill them, or pass lengths")
    if hasattr(kind, "detach"):
        # NumPy has no bfloat16.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return value.detach().float() if is_narrow else value.detach()
    if hasattr(kind, "select_dtypes") and all(dtype.kind in "fiub" for dtype in value.dtypes):
        # A DataFrame gives objects if it has nullable columns, or booleans beside numbers.
        array = np.asarray(value)
        return array.astype(FLOAT64) if array.dtype == object else array
    return value


def as_floats(name: str, value: object, dtype: np.dtype[Any] | None) -> Array:
    """An aligned array with a contiguous last axis, copied only if need be.

    Without `dtype`, float32 and narrower floats give float32, and everything else float64.
    """
    array = as_numbers(name, value)
    if dtype is None:
        dtype = FLOAT32 if array.dtype.kind == "f" and array.itemsize <= 4 else FLOAT64
    if array.dtype == dtype and array.flags.aligned and array.strides[-1:] == (dtype.itemsize,):
        return array
    return np.array(array, dtype, order="C")


def as_integers(name: str, value: object) -> Array:
    """An aligned array of indices. Floats pass if they are whole numbers."""
    array = as_numbers(name, value)
    if array.dtype.kind == "f" or array.dtype == np.uint64:
        whole = (array == np.rint(array)) & (np.abs(array) < np.float64(2**62))
        if not whole.all():
            raise ValueError(f"{name} must hold whole numbers, got {array[~whole].flat[0]}")
    return np.array(array, np.intp, order="C", copy=None if array.flags.aligned else True)


def as_lengths(value: object, batch: int, steps: int, name: str = "lengths") -> Array:
    """A private copy of one length for each sequence."""
    lengths = np.array(as_integers(name, value), ndmin=1)
    if lengths.shape != (batch,):
        raise ValueError(
            f"{name} must have shape ({batch},), one per sequence, got {lengths.shape}"
        )
    if batch and lengths.view(np.uintp).max() > steps:
        index = int(np.argmax(lengths.view(np.uintp) > steps))
        raise ValueError(f"{name} must be from 0 to {steps}, got {lengths[index]} at index {index}")
    return lengths


def live_steps(lengths: Array, steps: int) -> Array:
    """(batch, steps) flags of the steps that are not padding."""
    return np.arange(steps) < lengths[:, None]


def as_flags(name: str, value: object) -> Array:
    flags = as_numbers(name, value)
    if flags.dtype != bool and (wrong := (flags != 0) & (flags != 1)).any():
        raise ValueError(f"{name} must hold booleans, or 0 and 1, got {flags[wrong][0]}")
    return flags.astype(bool, copy=False)


_unseeded: ContextVar[np.random.Generator | None] = ContextVar("unseeded", default=None)


@contextlib.contextmanager
def drawing_from(rng: np.random.Generator) -> Iterator[None]:
    """Within it, a seed of None stands for this generator."""
    token = _unseeded.set(rng)
    try:
        yield
    finally:
        _unseeded.reset(token)


def as_generator(name: str, value: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(_unseeded.get() if value is None else value)
    except (ValueError, TypeError) as error:
        raise type(error)(
            f"{name} must be an integer from 0 up, a NumPy Generator or None, got {value!r:.60}"
        ) from error


def is_ragged(value: object) -> bool:
    """Whether this is a list of sequences of different lengths."""
    if not isinstance(value, list | tuple):
        return False
    try:
        return len(set(map(len, value))) > 1
    except TypeError:
        return False


def as_sequences(
    name: str, sequences: Sequence[object]
) -> tuple[list[Array], Array, tuple[int, ...], np.dtype[Any]]:
    """A list of (time, ...) arrays, their lengths, and the shape and dtype that hold them all."""
    arrays = [as_numbers(f"{name}[{index}]", item) for index, item in enumerate(sequences)]
    filled = [array for array in arrays if array.shape != (0,)] or arrays
    for index, array in enumerate(arrays):
        if array.ndim == 0 or (array.shape != (0,) and array.shape[1:] != filled[0].shape[1:]):
            raise ValueError(
                f"{name}[{index}] must be a sequence with steps of shape {filled[0].shape[1:]}, "
                f"like the others, got shape {array.shape}"
            )
    lengths = np.array([len(array) for array in arrays], np.intp)
    dtype = np.result_type(*{array.dtype for array in filled})
    return arrays, lengths, (len(arrays), int(lengths.max()), *filled[0].shape[1:]), dtype


def pad(name: str, sequences: Sequence[object]) -> tuple[Array, Array]:
    """A list of (time, ...) arrays as one zero-padded (batch, time, ...) array, and lengths."""
    if alike := pad_alike(sequences):
        return alike
    arrays, lengths, shape, dtype = as_sequences(name, sequences)
    padded = np.zeros(shape, dtype)
    for row, array in zip(padded, arrays, strict=True):
        if len(array):
            row[: len(array)] = array
    return padded, lengths


def pad_targets(targets: Any, lengths: Any) -> tuple[Any, Any]:
    """Targets and `target_lengths` as they came, or those of a ragged list once padded."""
    if not is_ragged(targets):
        return targets, lengths
    if lengths is not None:
        raise ValueError("target_lengths must be None when targets have their own lengths")
    return pad("targets", targets)


def check_tokens(name: str, tokens: Array, count: int, lengths: Array | None) -> None:
    """(batch, time) indices must be below `count`, except in the padding."""
    # Seen as unsigned, negative ids are too large as well.
    wrong = tokens.view(np.uintp) >= count
    if lengths is not None:
        wrong &= live_steps(lengths, tokens.shape[1])
    if wrong.any():
        sequence, step = np.argwhere(wrong)[0]
        raise ValueError(
            f"{name} must hold token ids from 0 to {count - 1}, got "
            f"{tokens[sequence, step]} in sequence {sequence} at step {step}"
        )


def check_shape(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def check_count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= int(value) <= maximum:
        bound = f"at least {minimum}" if int(value) < minimum else f"at most {maximum}"
        raise ValueError(f"{name} must be {bound}, got {value}")
    return int(value)


def check_number(
    name: str,
    value: object,
    *,
    minimum: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    """A finite number that is at least `minimum`, and strictly between `above` and `below`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (above < number < below and number >= minimum):
        limits = (("at least", minimum), ("above", above), ("below", below))
        bounds = [f"{word} {limit:g}" for word, limit in limits if math.isfinite(limit)]
        raise ValueError(f"{name} must be {' and '.join(['finite', *bounds])}, got {value}")
    return number


def check_choice(name: str, value: object, choices: Sequence[Choice]) -> Choice:
    if value is None or isinstance(value, str | int | np.bool_ | np.integer):
        for choice in choices:
            if value == choice:
                return choice
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_choices(name: str, value: object, choices: Sequence[Choice]) -> tuple[Choice, ...]:
    """One of the choices, or a list of different ones."""
    given = value if isinstance(value, list | tuple) and value else [value]
    chosen = tuple(check_choice(name, item, choices) for item in given)
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{name} must name each choice once, got {value!r}")
    return chosen


def check_flag(name: str, value: object) -> bool:
    return check_choice(name, value, (False, True))


def check_like(name: str, values: Any, usual: Mapping[str, Any]) -> None:
    """Saved values must have the usual names, and the usual kind of number under each."""
    if values.keys() != usual.keys():
        raise ValueError(f"{name} must hold {list(usual)}, got {list(values)}")
    for key, example in usual.items():
        if isinstance(example, bool):
            check_flag(key, values[key])
        elif isinstance(example, int):
            check_count(key, values[key], 0, 2**63 - 1)
        elif isinstance(example, float):
            check_shape(key, as_numbers(key, values[key]), ())


def check_dtype(value: DTypeLike) -> np.dtype[Any]:
    for dtype in (FLOAT32, FLOAT64):
        if value is not None and dtype == value:
            return dtype
    raise ValueError(f"dtype must be float32 or float64, got {value!r}")
