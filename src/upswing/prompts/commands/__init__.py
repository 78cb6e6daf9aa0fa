"""What `upswing prompts` does between its flags and its output."""
