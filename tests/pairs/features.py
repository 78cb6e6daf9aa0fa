"""The features that must combine, the pairs that are refused, and a trial of one choice of each."""

import functools
import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import upswing as up
from tests import toys
from tests.pairs import worlds
from upswing.engines.choice import has_bf16
from upswing.engines.torch.engine import TorchEngine
from upswing.export import export_onnx


@dataclass(frozen=True)
class Own(up.AWR):
    def loss(self, samples):
        return super().loss(samples) + 0.01 * samples.outputs.tanh().square().mean(-1)


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.read = nn.Linear(sum(np.size(leaf) for leaf in tree_leaves(space.sample())), 7)

    def forward(self, obs):
        leaves = [leaf.float().reshape(leaf.shape[0], -1) for leaf in tree_leaves(obs)]
        return self.read(torch.cat(leaves, 1).tanh()).relu()


REPLAY = {"batches": 2, "batch_size": 12, "replay_steps": 48}
OBJECTIVES = {
    "ppo": up.PPO(epochs=2, minibatches=2),
    "impala": up.IMPALA(upgo_weight=1),
    "awr": up.AWR(**REPLAY),
    "reinforce": up.Reinforce(),
    "cloning": up.Cloning(),
    "own": Own(**REPLAY),
}
CELLS = "lstm", "gru", "rnn", "mingru", "lru"
MEMORIES = {"none": None, **{name: name for name in CELLS}, "gtrxl": up.GTrXL(window=3), "own": toys.Leaky}
TEAMS = {"talk": {"comm": up.CommNet()}, "central": {"central_critic": True, "agent_ids": True}}
ENTITIES = {
    False: None,
    "set": up.Entities("rows", size=3, most=4),
    "pointer": up.Entities("rows", True, "here", size=3),
}
UPDATE_SECONDS = 1000  # On the clock that a budget of time reads here.
FEATURES = {
    "objective": list(OBJECTIVES),
    "memory": list(MEMORIES),
    "encoder": ["stock", "own"],
    "space": list(worlds.SPACES),
    "masks": [False, True],
    "entities": list(ENTITIES),
    "limits": [False, True],
    "team": ["alone", "shared", "separate", "talk", "central"],
    "turns": [False, True],
    "league": [False, True],
    "source": ["sync", "pool", "workers", "data"],
    "compiled": [False, True],
    "engine": ["native", "torch"],
    "threads": [1, 2],
    "bf16": [False, True],
    "seconds": [False, True],
    "resume": [False, True],
    "export": [False, True],
}
COSTLY = (
    "entities",
    "limits",
    "compiled",
    "bf16",
    "seconds",
    "resume",
    "export",
)  # A row has these only where that covers more.
# Pairs that mean nothing, and so cannot be asked for.
VOID = [{"space": "real", "masks": True}, {"team": "alone", "turns": True}]
VOID += [{"compiled": True} | other for other in ({"source": "data"}, {"objective": "cloning"})]  # No env is played.
GAMES, SETS = ({"turns": True}, {"league": True}, {"team": "separate"}), ("set", "pointer")
# What each refusal must say.
REFUSED = [
    ({"team": "alone", "league": True}, "league"),
    ({"team": "talk", "turns": True}, "CommNet"),
    ({"source": "workers", "turns": True}, "workers cannot play turns"),
    ({"source": "workers", "league": True}, "workers cannot play .* a league"),
    ({"source": "workers", "team": "separate"}, "workers cannot play .* several policies"),
    *(({"source": "data", "team": team}, "one agent's") for team in FEATURES["team"][1:]),
    ({"source": "data", "turns": True}, "one agent's"),
    ({"source": "data", "league": True}, "league"),
    *(({"source": name, "objective": "cloning"}, "imitates recorded actions") for name in ("sync", "pool", "workers")),
    *(({"team": team, "objective": "cloning"}, "imitates recorded actions") for team in FEATURES["team"][1:]),
    *(({name: True, "objective": "cloning"}, "imitates recorded actions") for name in ("turns", "league", "limits")),
    *(({"source": "data", "objective": name}, "cannot learn from data") for name in ("ppo", "reinforce", "impala")),
    ({"compiled": True, "source": "pool"}, "needs envs in this process"),
    ({"limits": True, "source": "data"}, "Limits .* need an env to play"),
    *(({"limits": True} | game, "Limits need one policy, with no turns or league") for game in GAMES),
    *(({"entities": form} | game, "Entities .* one policy, with no turns") for form in SETS for game in GAMES),
    *(({"entities": form, "encoder": "own"}, "encoder would depend on the order") for form in SETS),
    *(({"entities": form, "team": "central"}, "central_critic would depend on the order") for form in SETS),
    ({"entities": "set", "source": "data"}, "cannot hold a Sequence"),
    ({"entities": "set", "objective": "cloning"}, "imitates recorded actions"),
    *(({"entities": "pointer", "space": space}, "A pointer needs the action") for space in ("real", "nested")),
]


def is_allowed(row):
    return not any(pair.items() <= row.items() for pair in [*VOID, *(pair for pair, _ in REFUSED)])


def pairs_in(row):
    return set(itertools.combinations(sorted(row.items(), key=repr), 2))


def allowed_pairs():
    choices = sorted(((name, value) for name, values in FEATURES.items() for value in values), key=repr)
    return [pair for pair in itertools.combinations(choices, 2) if len(dict(pair)) == 2 and is_allowed(dict(pair))]


@functools.cache
def covering_rows():
    """Each allowed pair is in one at least. A row starts from a missing pair, and takes the choices that add most."""
    rng, missing, rows = random.Random(0), dict.fromkeys(allowed_pairs()), []

    def gain(row):
        return len(pairs_in(row) & missing.keys())

    def grown(row):
        for name in rng.sample(list(FEATURES), len(FEATURES)):
            values = FEATURES[name] if name in COSTLY else rng.sample(FEATURES[name], len(FEATURES[name]))
            options = [{name: value} | row for value in values]
            if not (row := max(filter(is_allowed, options), key=gain, default=None)):
                return {}
        return row

    while missing:
        best = max((grown(dict(rng.choice(list(missing)))) for _ in range(5)), key=gain)
        assert best, "These pairs fit in no whole row."
        rows.append({name: best[name] for name in FEATURES})
        missing = {pair: None for pair in missing if pair not in pairs_in(best)}
    return rows


def label(row):
    return ",".join(name if value is True else f"{name}={value}" for name, value in row.items() if value is not False)


def make(row, **options):
    """The trainer, and its env and network."""
    kind = worlds.in_turn if row["turns"] else worlds.Alone if row["team"] == "alone" else worlds.Together
    env = functools.partial(kind, row["space"], row["masks"], row["entities"], row["limits"])
    parts = {"memory": MEMORIES[row["memory"]], "encoder": Encoder if row["encoder"] == "own" else None}
    parts |= {"entities": ENTITIES[row["entities"]], "memory_size": 5 if row["memory"] == "own" else 4}
    hidden = (32, 16) if row["bf16"] else (6,)  # The native engine rounds no thinner layer.
    network = up.Network(hidden, **parts, **TEAMS.get(row["team"], {}))
    options |= {"pool": {"vector": "pool", "processes": 2}, "workers": {"workers": row["threads"]}}.get(
        row["source"], {}
    )
    options |= {"policies": "separate" if row["team"] == "separate" else None, "num_envs": 4, "rollout_steps": 7}
    options |= {"league": up.League(every=1) if row["league"] else None, "threads": row["threads"]}
    options |= {"compile_env": row["compiled"], "limits": {"cost": 2 * worlds.COST} if row["limits"] else None}
    options |= {"precision": "bf16" if row["bf16"] else "float32", "data": data_of(row), "engine": row["engine"]}
    # With its epochs left open, a budget of time begins by timing the env.
    objective = up.PPO(minibatches=2) if row["seconds"] and row["objective"] == "ppo" else OBJECTIVES[row["objective"]]
    return toys.trainer(env, objective, network, **options), env, network


def data_of(row):
    return list(worlds.episodes(row["space"], row["entities"])) if row["source"] == "data" else None


def rounds(row):
    """The native engine imitates bf16 instructions that the CPU lacks. There torch must fall back to float32."""
    return row["bf16"] and (row["engine"] == "native" or has_bf16("cpu"))


def train(trainer, row, updates):
    """So many more updates. Under a budget of time, it is the clock that must end them."""
    if not row["seconds"]:
        return [trainer.step() for _ in range(updates)][-1]
    ticks = itertools.count(step=0.01)
    clock = SimpleNamespace(perf_counter=lambda: UPDATE_SECONDS * trainer._state.updates + next(ticks))
    with mock.patch("upswing.training.budget.time", clock):
        metrics = trainer.train(seconds=UPDATE_SECONDS * updates)
    assert trainer.recipe.target_seconds == UPDATE_SECONDS * updates and trainer.recipe.target_steps <= trainer.steps
    return metrics


def check_features(trainer, row, metrics):
    """Each is at work, and has not just been accepted."""
    assert trainer.engine_name == row["engine"] and np.isfinite(metrics["loss"])
    assert trainer.env_engine == ("compiled" if row["compiled"] else "python")
    assert metrics.get("python_steps") == (0 if row["compiled"] else None)
    if row["limits"]:
        assert metrics["info_sum/cost"] == worlds.COST and metrics["multiplier/cost"] > 0
        assert not row["seconds"] or metrics["eval_info_sum/cost"] == worlds.COST
    if row["entities"]:
        mean = trainer.policy.inputs.entities.mean
        assert mean.min() > worlds.LOW and mean.max() < worlds.HIGH
    for learner in trainer._state.learners.values():
        engine, rollout = learner.engine, learner.rollout
        assert engine.bf16 == rounds(row)
        if engine.bf16:
            index, _ = rollout.with_final_observations()
            rough, exact = (np.asarray(each.values(rollout, index)) for each in (engine, TorchEngine(engine.policy)))
            assert 1e-5 < np.abs(rough - exact).max() / np.abs(exact).max() < 0.1


def multipliers(trainer):
    lagrangian = trainer._state.learner.lagrangian
    return lagrangian and lagrangian.multipliers


def try_out(row, folder):
    """Train, and use the result in every way that the row asks for."""
    with mock.patch("upswing.training.setup.has_bf16", lambda device: rounds(row)):
        _try_out(row, folder)


def _try_out(row, folder):
    trainer, env, network = make(row, run_dir=folder / "run")
    before = [toys.weights(policy) for policy in trainer.policies.values()]
    metrics = train(trainer, row, 3)
    check_features(trainer, row, metrics)
    trainer.save()
    trainer.close()
    weights = [toys.weights(policy) for policy in trainer.policies.values()]
    assert metrics["updates"] == 3 and not any(map(torch.equal, before, weights))

    loaded = up.load(folder / "run", network=network)
    played = [up.evaluate(agent, env, episodes=2, greedy=False) for agent in (trainer.agent(), loaded)]
    assert played[0].returns == played[1].returns

    if row["resume"]:
        again = up.Trainer.resume(folder / "run", env, network, objective=type(trainer.objective), data=data_of(row))
        assert all(map(torch.equal, weights, map(toys.weights, again.policies.values())))
        assert multipliers(again) == multipliers(trainer)
        assert (again.recipe.aims, again.recipe.target_steps) == (trainer.recipe.aims, trainer.recipe.target_steps)
        metrics = train(again, row, 1)
        check_features(again, row, metrics)
        assert metrics["updates"] == 4
        again.close()
    if row["export"]:
        side = {"policy": "b"} if row["team"] == "separate" else {}
        ports = export_onnx(loaded, folder / "policy.onnx", **side, player="b" if row["turns"] else None)
        assert any(name.startswith("state") for name in ports["inputs"]) == (row["memory"] != "none")
        assert any("rows" in name for name in ports["inputs"]) == bool(row["entities"])
