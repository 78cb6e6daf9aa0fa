"""What all else stands on: errors and findings, progress, users' files and code, and the machinery of settings."""
