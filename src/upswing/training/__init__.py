"""The trainer, with its normalisers and guards."""
