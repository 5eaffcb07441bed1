"""What users call: the session, and onnxruntime's interface on top of it."""
