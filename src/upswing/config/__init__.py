"""The frozen configs and the tasks' presets. Nothing here imports torch."""
