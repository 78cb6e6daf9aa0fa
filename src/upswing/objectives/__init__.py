"""Each objective turns a rollout into a weight on each log-probability and a target for each value."""
