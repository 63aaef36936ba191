"""Models to and from other frameworks. None of those frameworks is imported until it is needed."""

from .keras_import import from_keras
from .onnx_models import from_onnx, to_onnx
from .torch_export import to_torch_state_dict
from .torch_import import from_torch

__all__ = ["from_keras", "from_onnx", "from_torch", "to_onnx", "to_torch_state_dict"]
