"""The families of standard tasks, known by their ids before their packages are imported."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import gymnasium

from upswing.base.errors import EnvError


@dataclass(frozen=True)
class Family:
    """Importing `module` registers the `ids`, a pattern, and `requirement` is what to give pip for it."""

    name: str
    ids: str
    module: str
    requirement: str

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


def family_of(env: object) -> Family | None:
    """The family of an id, which may come as `package:Id`. An env that is given as code has none."""
    if not isinstance(env, str):
        return None
    package, _, id = env.rpartition(":")
    if package and not re.search(r"-v\d+$", id):
        return None
    spec = gymnasium.registry.get(id)
    home = spec.entry_point if spec and isinstance(spec.entry_point, str) else package
    for family in FAMILIES:
        if re.fullmatch(family.ids, id) or re.match(rf"{re.escape(family.module)}\b", home):
            return family
    return ATARI if not spec and _is_atari_game(id) else None


def _is_atari_game(id: str) -> bool:
    """Nothing but its name tells an id such as `SpaceInvaders-v4` from any other."""
    if not re.fullmatch(r"\w+-v[04]", id) or not (package := find_spec(ATARI.module)):
        return False
    games = Path(str(package.origin)).parent.glob("roms/*.bin")
    return id[:-3].lower() in {game.stem.replace("_", "") for game in games}
