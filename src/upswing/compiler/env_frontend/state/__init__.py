"""An env's objects as Python has them: what they may hold, and their way into a heap, back, and into a checkpoint."""
