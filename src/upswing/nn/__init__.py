"""The layers of a policy."""
