"""onnxruntime's own operators, written on the same functions as the standard ones."""

MICROSOFT = "com.microsoft"
