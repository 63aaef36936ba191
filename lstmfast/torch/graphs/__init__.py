"""A PyTorch module with a forward of its own, as a graph. This needs PyTorch and onnx."""
