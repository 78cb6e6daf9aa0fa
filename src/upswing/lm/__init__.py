"""Hugging Face language models: loading them, their tokens and chat templates, and decoding with a cache."""
