"""Other libraries' names for what Upswing does."""
