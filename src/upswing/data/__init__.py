"""What a source of rollouts gives, and where it is kept."""
