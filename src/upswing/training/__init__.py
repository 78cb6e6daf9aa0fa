"""Training an agent: the trainer, its presets and guards, several seeds and sweeps."""
