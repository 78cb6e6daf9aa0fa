"""Writing a step's instructions: the values that expressions stand for, their cells, and branches and loops."""
