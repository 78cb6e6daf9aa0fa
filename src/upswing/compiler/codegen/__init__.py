"""Kernels that are generated for one formula over nested loops, such as a product with its bias and activation."""
