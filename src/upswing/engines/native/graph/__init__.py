"""What a module computes, as a small graph: how it is recorded, differentiated and lowered to kernels."""
