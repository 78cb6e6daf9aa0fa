"""All that is compiled: the kinds of task, their batch, and the built-in tasks, which this module names."""

from importlib import import_module
from typing import Any

import gymnasium

# Each id's factory, as module and name, and Gymnasium's time limit for it.
SINGLE = {
    "upswing/CartPole-v1": ("control", "cartpole", 500),
    "upswing/Pendulum-v1": ("control", "pendulum", 200),
    "upswing/StatelessCartPole-v0": ("control", "stateless_cartpole", 500),
    "upswing/RepeatAfterMe-v0": ("repeat", "repeat_after_me", None),
    "upswing/RepeatInitialObs-v0": ("repeat", "repeat_initial_obs", None),
}
TEAMS = {
    "upswing/Levers-v0": ("levers", "levers"),
    "upswing/TrafficJunctionEasy-v0": ("junction", "easy"),
    "upswing/TrafficJunctionMedium-v0": ("junction", "medium"),
    "upswing/TrafficJunctionHard-v0": ("junction", "hard"),
}
GAMES = {
    "upswing/ConnectFour-v0": ("connect_four", "connect_four"),
    "upswing/LeducPoker-v0": ("leduc", "leduc_poker"),
}
MULTI_AGENT = TEAMS | GAMES


def make_task(id: str, **arguments: Any) -> Any:
    """A built-in `Task`, `TeamTask` or `TurnTask`. Its `.env()` is the Gymnasium or PettingZoo form."""
    module, name, *_ = (SINGLE | MULTI_AGENT)[id]
    return getattr(import_module(f"{__name__}.{module}"), name)(**arguments)


def make_env(task_id: str, render_mode: str | None = None, **arguments: Any) -> Any:
    return make_task(task_id, **arguments).env(render_mode)


def register() -> None:
    for id, (_, _, limit) in SINGLE.items():
        if id not in gymnasium.registry:
            gymnasium.register(id, f"{__name__}:make_env", max_episode_steps=limit, kwargs={"task_id": id})
