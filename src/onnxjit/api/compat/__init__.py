"""onnxruntime's Python interface, as a thin layer over `Session`."""
