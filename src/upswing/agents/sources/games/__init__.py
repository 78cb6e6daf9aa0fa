"""Several policies, opponents and turns: one table of envs, at which each policy plays its own seats."""
