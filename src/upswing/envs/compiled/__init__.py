"""Envs compiled into the rollout, each together with its adapter. Their `SerialEnvs` is the plain twin."""
