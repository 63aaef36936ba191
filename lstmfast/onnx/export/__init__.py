"""Any model as an ONNX file: a rule for each kind of value in its graph."""
