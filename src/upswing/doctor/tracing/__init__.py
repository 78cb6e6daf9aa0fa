"""What is kept of a watched run: where each tensor came from, the end of the loss, and the calls of envs."""
