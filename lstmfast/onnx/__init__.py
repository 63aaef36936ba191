"""Whole ONNX files behind ONNX Runtime's names. The onnx package is imported only to read one.

`import lstmfast.onnx as onnxruntime` serves a program that only makes sessions and runs them.
"""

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
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
