"""Libraries tell the CPU build from the GPU one by this name."""

package_name = "onnxruntime"
