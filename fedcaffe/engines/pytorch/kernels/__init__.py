"""Our own CPU kernels: Python that writes LLVM's code, compiled for the processor on first use."""
