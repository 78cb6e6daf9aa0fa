"""The trainer's guards: what stops an update or makes it smaller, and what only deserves a warning."""
