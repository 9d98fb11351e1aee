"""Building blocks of compiled code: JIT decorators, intrinsics, vectors and optimizer steps."""
