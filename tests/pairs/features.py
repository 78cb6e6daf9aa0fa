"""The features that must combine, the pairs that are refused, and a trial of one choice of each."""

import functools
import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import upswing as up
from tests import toys
from tests.pairs import worlds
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
FEATURES = {
    "objective": list(OBJECTIVES),
    "memory": list(MEMORIES),
    "encoder": ["stock", "own"],
    "space": list(worlds.SPACES),
    "masks": [False, True],
    "team": ["alone", "shared", "separate", "talk", "central"],
    "turns": [False, True],
    "league": [False, True],
    "source": ["sync", "pool", "workers", "data"],
    "compiled": [False, True],
    "engine": ["native", "torch"],
    "threads": [1, 2],
    "resume": [False, True],
    "export": [False, True],
}
COSTLY = "compiled", "resume", "export"  # A row has these only where that covers more.
# Pairs that mean nothing, and so cannot be asked for.
VOID = [{"space": "real", "masks": True}, {"team": "alone", "turns": True}]
VOID += [{"compiled": True} | other for other in ({"source": "pool"}, {"source": "data"}, {"objective": "cloning"})]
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
    *(({name: True, "objective": "cloning"}, "imitates recorded actions") for name in ("turns", "league")),
    *(({"source": "data", "objective": name}, "cannot learn from data") for name in ("ppo", "reinforce", "impala")),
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
    env = functools.partial(kind, row["space"], row["masks"])
    parts = {"memory": MEMORIES[row["memory"]], "encoder": Encoder if row["encoder"] == "own" else None}
    network = up.Network((6,), memory_size=5 if row["memory"] == "own" else 4, **parts, **TEAMS.get(row["team"], {}))
    options |= {
        "sync": {},
        "pool": {"vector": "pool", "processes": 2},
        "workers": {"workers": row["threads"]},
        "data": {"data": list(worlds.episodes(row["space"]))},
    }[row["source"]]
    options |= {"policies": "separate" if row["team"] == "separate" else None, "num_envs": 4, "rollout_steps": 7}
    options |= {"league": up.League(every=1) if row["league"] else None, "threads": row["threads"]}
    options |= {"compile_env": "auto" if row["compiled"] else False}
    return toys.trainer(env, OBJECTIVES[row["objective"]], network, engine=row["engine"], **options), env, network


def try_out(row, folder, **options):
    """Train, and use the result in every way that the row asks for."""
    trainer, env, network = make(row, run_dir=folder / "run", **options)
    before = [toys.weights(policy) for policy in trainer.policies.values()]
    metrics = [trainer.step() for _ in range(3)][-1]
    trainer.save()
    trainer.close()
    weights = [toys.weights(policy) for policy in trainer.policies.values()]
    assert trainer.engine_name == row["engine"] and np.isfinite(metrics["loss"])
    assert ("python_steps" in metrics) == row["compiled"]
    assert not any(map(torch.equal, before, weights))

    loaded = up.load(folder / "run", network=network)
    played = [up.evaluate(agent, env, episodes=2, greedy=False) for agent in (trainer.agent(), loaded)]
    assert played[0].returns == played[1].returns

    if row["resume"]:
        if row["source"] == "data":
            options["data"] = list(worlds.episodes(row["space"]))
        again = up.Trainer.resume(folder / "run", env, network, objective=type(trainer.objective), **options)
        assert all(map(torch.equal, weights, map(toys.weights, again.policies.values())))
        assert again.step()["updates"] == 4
        again.close()
    if row["export"]:
        side = {"policy": "b"} if row["team"] == "separate" else {}
        ports = export_onnx(loaded, folder / "policy.onnx", **side, player="b" if row["turns"] else None)
        assert any(name.startswith("state") for name in ports["inputs"]) == (row["memory"] != "none")
