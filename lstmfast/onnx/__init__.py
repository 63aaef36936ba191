"""Models from and to ONNX. The onnx package is not imported until it is needed."""

from .models import from_onnx, to_onnx

__all__ = ["from_onnx", "to_onnx"]
