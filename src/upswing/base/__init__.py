"""Errors, findings, the progress display and readers of users' files. Nothing here imports torch."""
