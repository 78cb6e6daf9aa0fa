"""The families of standard tasks, known by their ids before their packages are imported."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeGuard

import gymnasium

from upswing.base.errors import EnvError


@dataclass(frozen=True)
class Family:
    """Importing `module` registers the `ids`, a pattern, and `requirement` is what to give pip for it."""

    name: str
    ids: str
    module: str
    requirement: str

    def holds(self, module: str) -> bool:
        return bool(re.match(rf"{re.escape(self.module)}\b", module))

    def not_installed(self, what: str) -> EnvError:
        return EnvError(f"{what} needs a package that is not installed. Run: pip install {self.requirement}")


MUJOCO = Family(
    "MuJoCo",
    r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|Pusher|Reacher|Swimmer|Walker2d)(-v\d+)?",
    "gymnasium.envs.mujoco",
    '"gymnasium[mujoco]"',
)
BOX2D = Family(
    "Box2D",
    r"(LunarLander(Continuous)?|BipedalWalker(Hardcore)?|CarRacing)(-v\d+)?",
    "gymnasium.envs.box2d",
    '"gymnasium[box2d]"',
)
MINIGRID = Family("MiniGrid", r"(MiniGrid|BabyAI)-.+", "minigrid", "minigrid")
MINATAR = Family("MinAtar", r"MinAtar/.+", "minatar.gym", "minatar")
ATARI = Family("Atari", r"ALE/.+|\w+NoFrameskip-v[04]", "ale_py", "ale-py opencv-python-headless")
POPGYM = Family("POPGym", r"popgym-.+", "popgym", "popgym")
FAMILIES = MUJOCO, BOX2D, MINIGRID, MINATAR, ATARI, POPGYM


def is_id(env: object) -> TypeGuard[str]:
    """Whether it is an id, which may come as `package:Id`, rather than code or its name, `module:callable`."""
    return isinstance(env, str) and (":" not in env or bool(re.search(r"-v\d+$", env)))


def family_of(name: object) -> Family | None:
    """The family of an id, or of a `module:Class` in a family's own package."""
    if not isinstance(name, str):
        return None
    package, _, id = name.rpartition(":")
    if not is_id(name):
        return next((family for family in FAMILIES if family.holds(package)), None)
    spec = gymnasium.registry.get(id)
    home = spec.entry_point if spec and isinstance(spec.entry_point, str) else package
    for family in FAMILIES:
        if re.fullmatch(family.ids, id) or family.holds(home):
            return family
    return ATARI if not spec and _is_atari_game(id) else None


def _is_atari_game(id: str) -> bool:
    """Nothing but its name tells an id such as `SpaceInvaders-v4` from any other."""
    if not re.fullmatch(r"\w+-v[04]", id) or not (package := find_spec(ATARI.module)):
        return False
    games = Path(str(package.origin)).parent.glob("roms/*.bin")
    return id[:-3].lower() in {game.stem.replace("_", "") for game in games}
