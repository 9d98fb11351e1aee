"""Sparse rows: readers, compact record storage, and packing for the kernels."""
