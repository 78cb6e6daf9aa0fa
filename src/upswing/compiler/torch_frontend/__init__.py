"""From what a torch module or a loss does to a graph, and whether that recording still holds."""
