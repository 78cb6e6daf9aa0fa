"""Agents in envs: the sources of their rollouts, and acting, evaluating and loading a trained one."""
