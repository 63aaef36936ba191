"""Models to and from other frameworks. None of those frameworks is imported until it is needed."""

from .torch_export import to_torch_state_dict
from .torch_import import from_torch

__all__ = ["from_torch", "to_torch_state_dict"]
