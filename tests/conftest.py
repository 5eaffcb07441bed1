import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["ONNXJIT_CACHE"] = "off"
