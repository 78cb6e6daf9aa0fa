"""Recorded episodes: read, checked, kept compactly, and dealt out as rollouts."""
