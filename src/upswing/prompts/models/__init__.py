"""Frozen models: language models (local ones, endpoints and callables), their cached answers, and text encoders."""
