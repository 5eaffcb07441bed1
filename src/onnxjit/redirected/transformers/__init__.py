"""The part of onnxruntime's tools for transformers that Optimum imports."""
