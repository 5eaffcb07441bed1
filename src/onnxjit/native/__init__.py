"""Machine code: a typed builder of LLVM IR, descriptions of processors, and the JIT."""
