"""Frozen language models: local ones, endpoints and Python callables."""
