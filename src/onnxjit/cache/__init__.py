"""Keeps compiled models on disk, so that a later load needs neither `onnx` nor the compiler."""
