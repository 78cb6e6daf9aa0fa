"""Envs written as functions on arrays, and the built-in tasks, which this module names."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

# What makes each id's env, and Gymnasium's time limit for it.
SINGLE = {
    "upswing/CartPole-v1": ("gymnasium.envs.classic_control:CartPoleEnv", 500),
    "upswing/Pendulum-v1": ("gymnasium.envs.classic_control:PendulumEnv", 200),
    "upswing/StatelessCartPole-v0": (f"{__name__}.stateless_cartpole:StatelessCartPole", 500),
    "upswing/RepeatAfterMe-v0": (f"{__name__}.repeat:repeat_after_me", None),
    "upswing/RepeatInitialObs-v0": (f"{__name__}.repeat:repeat_initial_obs", None),
}
TEAMS = {
    "upswing/Levers-v0": f"{__name__}.levers:levers",
    "upswing/TrafficJunctionEasy-v0": f"{__name__}.junction:easy",
    "upswing/TrafficJunctionMedium-v0": f"{__name__}.junction:medium",
    "upswing/TrafficJunctionHard-v0": f"{__name__}.junction:hard",
}
GAMES = {
    "upswing/ConnectFour-v0": f"{__name__}.connect_four:connect_four",
    "upswing/LeducPoker-v0": f"{__name__}.leduc:leduc_poker",
}
MULTI_AGENT = TEAMS | GAMES


def make_task(id: str, **arguments: Any) -> Any:
    """A built-in `TeamTask` or `TurnTask`. Its `.env()` is the PettingZoo form."""
    return load_env_creator(MULTI_AGENT[id])(**arguments)


def make_env(task_id: str, render_mode: str | None = None, **arguments: Any) -> Any:
    if task_id in SINGLE:
        return load_env_creator(SINGLE[task_id][0])(render_mode=render_mode, **arguments)
    return make_task(task_id, **arguments).env(render_mode)


def register() -> None:
    for id, (entry_point, limit) in SINGLE.items():
        if id not in gymnasium.registry:
            gymnasium.register(id, entry_point, max_episode_steps=limit)
