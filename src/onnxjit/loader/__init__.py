"""From an ONNX file to a tensor graph."""
