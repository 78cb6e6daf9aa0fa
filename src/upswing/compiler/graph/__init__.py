"""What is computed, as a small graph: its nodes, their gradients, and which of them are fused."""
