"""A layer's settings are fixed once it is built, since its plans rely on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# The settings that layers have as attributes. The names in `config()` are settings too.
ATTRIBUTES = frozenset({
    "attention", "backend", "batch_first", "bidirectional", "can_quantize", "direction", "dtype",
    "end_token", "gives_tokens", "hidden_size", "input_shape", "input_size", "inputs", "kinds",
    "layers", "mixes_features", "output_shape", "output_size", "outputs", "pools", "precisions",
    "quantized", "takes_targets", "takes_tokens", "uses_time",
})  # fmt: skip


class ReadOnlySettings:
    """Only a constructor may assign a setting. Other attributes are the user's to set."""

    _config: dict[str, Any]
    _running_constructors = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if constructor := vars(cls).get("__init__"):
            cls.__init__ = _counted(constructor)  # type: ignore[method-assign]

    def _refuse_if_setting(self, name: str) -> None:
        if self._running_constructors:
            return
        if name in ATTRIBUTES or name in getattr(self, "_config", ()):
            raise AttributeError(
                f"{name} is read-only: build a new {type(self).__name__} with the settings that "
                "you want, and give it the weights with new.load_parameters(old.parameters())"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_if_setting(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_if_setting(name)
        super().__delattr__(name)


def _counted(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: ReadOnlySettings, *arguments: Any, **options: Any) -> None:
        self._running_constructors += 1
        try:
            constructor(self, *arguments, **options)
        finally:
            self._running_constructors -= 1

    return construct
