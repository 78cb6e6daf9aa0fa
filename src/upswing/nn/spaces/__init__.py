"""How Gymnasium spaces, however nested, map onto flat rows of float32. Nothing here imports torch."""
