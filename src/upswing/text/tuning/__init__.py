"""Tuning a pretrained causal language model toward a reward."""
