"""Python's statements, expressions, attributes and calls."""
