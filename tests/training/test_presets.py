"""An objective or a network changes only the settings that it names."""

import copy
import dataclasses
import pickle
from dataclasses import dataclass

import gymnasium
import pytest
from torch import nn

import upswing as up
from tests import toys
from upswing.base.overrides import settings
from upswing.cli.train import read
from upswing.training.presets import preset_for

LEDUC, BLIND, LEVERS = "upswing/LeducPoker-v0", "upswing/StatelessCartPole-v0", "upswing/Levers-v0"
POPGYM = "popgym-RepeatPreviousEasy-v0"


@dataclass(frozen=True)
class Patient(up.PPO):
    lam: float = 0.95
    calm: float = 0.5

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "discount", 1 - self.gamma)


@dataclass(frozen=True)
class Plain(up.Objective):
    targets, loss = up.Reinforce.targets, up.Reinforce.loss


@dataclass(frozen=True, slots=True)
class WithSlots(up.PPO):
    calm: float = 0.5


class WithOwnInit(up.PPO):
    def __init__(self):
        super().__init__(clip=0.3)


def changes(used, preset):
    return {name: value for name, value in settings(used).items() if value != getattr(preset, name, value)}


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        (up.PPO(), {}),
        (up.PPO(lr=1e-3), {"lr": 1e-3}),
        (up.PPO(magnet_weight=0, epochs=10), {"magnet_weight": 0, "epochs": 10}),
        (dataclasses.replace(up.PPO(lr=1e-3), epochs=10), {"lr": 1e-3, "epochs": 10}),
        (up.PPO(lr=1e-3).with_settings(gamma=0.99), {"lr": 1e-3, "gamma": 0.99}),
        (pickle.loads(pickle.dumps(copy.deepcopy(up.PPO(lr=1e-3)))), {"lr": 1e-3}),
        (Patient(lr=1e-3), {"lr": 1e-3, "lam": 0.95}),
        (WithSlots(lr=1e-3), {"lr": 1e-3}),
        (WithOwnInit(), {"clip": 0.3}),
        (Plain(lr=1e-3), {"lr": 1e-3}),
        (up.IMPALA(), {"lam": 1.0, "minibatches": 1, "entropy_weight": 0.003}),
    ],
)
def test_an_objective_changes_what_it_names_even_to_a_default(given, changed):
    preset = preset_for(LEDUC)
    assert changes(preset.objective_for(given), preset.objective) == changed


def test_the_trainer_shows_the_result_and_a_subclass_derives_from_it():
    given = Patient(0.25, lr=1e-3)
    used = up.Trainer(LEDUC, given, num_envs=2, engine="torch").objective
    assert (type(used), used.lam, used.gamma, used.magnet_weight, used.discount) == (Patient, 0.25, 1, 0.2, 0)
    assert given.gamma == 0.99


def test_another_kind_of_objective_does_not_take_ppos_many_passes():
    preset = preset_for("MinAtar/Breakout-v1")
    assert (preset.objective_for(Plain()).epochs, preset.objective_for(Patient()).epochs) == (1, 3)
    assert (preset.rollout_steps_for(Patient()), preset.rollout_steps_for(up.IMPALA())) == (64, 16)


@pytest.mark.parametrize(
    ("env", "given", "flags"),
    [
        (BLIND, (up.PPO(lr=1e-3), up.Network(hidden=(128,))), "--lr 1e-3 --hidden 128"),
        (BLIND, (up.AWR(beta=2), up.Network(memory=None)), "--algo awr --beta 2 --memory none"),
        (LEVERS, (None, up.Network(comm=up.CommNet(layers=2))), "--comm --comm-layers 2"),
        (POPGYM, (None, up.Network(memory=up.GTrXL(window=9))), "--memory gtrxl --gtrxl-window 9"),
        (POPGYM, (None, up.Network(memory="gtrxl")), "--memory gtrxl"),
    ],
)
def test_python_and_the_flags_agree(env, given, flags):
    preset, (_, objective, network, _) = preset_for(env), read([env, *flags.split()])
    assert (preset.objective_for(given[0]), preset.network_for(given[1])) == (objective, network)


def test_a_network_keeps_the_memory_that_its_task_needs_unless_it_names_another():
    networks = up.Network((128,)), up.Network(memory=None), dataclasses.replace(up.Network((128,)), memory=None)
    used = [toys.trainer(BLIND, None, network, engine="torch").policy.network for network in networks]
    assert [(each.hidden, each.memory) for each in used] == [((128,), "lstm"), ((64,), None), ((128,), None)]


def test_a_run_keeps_its_own_settings_whatever_its_preset_says(tmp_path):
    def encoder(space):
        return nn.Linear(2, 3)

    trainer = toys.trainer(BLIND, up.PPO(gamma=0.99), up.Network(encoder=encoder, shared=False), run_dir=tmp_path)
    trainer.save()
    resumed = up.Trainer.resume(tmp_path, network=up.Network(encoder=encoder), progress=False)
    assert (resumed.objective, resumed.policy.network) == (trainer.objective, trainer.policy.network)
    assert up.load(tmp_path, network=up.Network(encoder=encoder)).policy.network.memory == "lstm"
    with pytest.raises(up.UpswingError, match="trained with activation='tanh'"):
        up.load(tmp_path, network=up.Network(encoder=encoder, activation="relu"))


@pytest.mark.parametrize(
    "given",
    [
        lambda: gymnasium.make(BLIND),
        lambda: gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(BLIND)),
        lambda: gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(BLIND)] * 16),
    ],
)
def test_a_callable_gets_the_preset_of_what_it_makes(given):
    by_id, by_code = (up.Trainer(env, engine="torch", progress=False).recipe for env in (BLIND, given))
    assert by_code.network.memory == "lstm"
    for name in ("objective", "network", "num_envs", "rollout_steps"):
        assert getattr(by_code, name) == getattr(by_id, name)


def make_repeat():
    from popgym.envs import RepeatPreviousEasy

    return RepeatPreviousEasy()


def test_a_familys_own_class_brings_its_preset_but_a_users_subclass_does_not():
    pytest.importorskip("popgym")

    class Own(type(make_repeat())):
        pass

    ready, own = (up.Trainer(env, engine="torch", progress=False).recipe for env in (make_repeat(), Own))
    assert (ready.network.memory, own.network.memory) == ("lru", None)
    command, _, network, _ = read([f"{__name__}:make_repeat"])
    assert (command.steps, network) == (preset_for(POPGYM).steps, preset_for(POPGYM).network)
