"""Recorded episodes: read, checked, kept compactly, and turned into rollouts."""
