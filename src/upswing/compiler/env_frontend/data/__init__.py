"""Numbers, arrays, containers and texts in compiled code."""
