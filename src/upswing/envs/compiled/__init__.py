"""A user's own Gymnasium envs, compiled into the rollout. `PlainEnvs` is the plain twin, and plays what is left."""
