"""Run folders: their config, metrics and checkpoints."""
