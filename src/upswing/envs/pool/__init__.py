"""Python envs in subprocesses, which step straight into the trainer's rollout."""
