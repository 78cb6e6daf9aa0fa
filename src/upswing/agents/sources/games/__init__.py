"""Several policies, opponents and turns: one batch of envs, in which each policy plays its own seats."""
