"""Kernels written by hand, in Numba on NumPy arrays, and `jit`, which compiles them. Nothing here imports torch."""
