"""Numba code on NumPy arrays. Nothing here imports torch."""
