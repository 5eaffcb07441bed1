"""The CPU backend: schedules that turn kernels into vectorised, threaded LLVM IR."""
