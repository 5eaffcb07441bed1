"""From a tensor graph to a program of fused kernels. Nothing here depends on the processor."""
