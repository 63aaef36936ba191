"""Models from and to ONNX. The onnx package is not imported until it is needed.

`import lstmfast.onnx as onnxruntime` serves a program that only makes sessions and runs them.
"""

from .models import from_onnx, to_onnx
from .session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "from_onnx",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "to_onnx",
]
