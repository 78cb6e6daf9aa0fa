"""Sources of rollouts: envs in this process, and Ray workers."""
