"""Where rollouts come from: envs in this process, games, Ray workers and recorded episodes."""
