"""What runs the policy forward and backward: `torch`, the reference, or `native`, compiled for a CPU."""
