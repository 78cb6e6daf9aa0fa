"""Rollouts from Ray actors, on this machine or a cluster."""
