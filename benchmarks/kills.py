"""Whether every kind of run survives SIGKILL at random moments, and ends as if it had not been killed. Linux only.

python benchmarks/kills.py [--kills 200] [--only KIND ...]
"""

import argparse
import functools
import math
import multiprocessing
import random
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from measure import print_head, print_row
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._pytree import keystr, tree_leaves_with_path

import upswing as up
from upswing.runs import loop
from upswing.runs.folder import RunFolder

WORDS = ["<end>", "ant", "bee", "cat", "dog"]
SMALL = functools.partial(up.Network, (32,), memory_size=32)


class Kind(NamedTuple):
    start: Callable[[Path], object]
    resume: Callable[[Path], object]
    is_exact: bool = True  # Python envs are reset on resuming, so their runs go another way.


@dataclass(frozen=True)
class Own(up.PPO):
    def loss(self, samples):
        return super().loss(samples) + 0.01 * samples.outputs.square().mean(-1)


def agents(env, objective, network=None, *, is_exact=True, **options):
    def start(folder):
        sizes = {"num_envs": 8, "rollout_steps": 32}
        finish(up.Trainer(env, objective, network, **sizes, **options, seed=0, run_dir=folder, progress=False))

    def finish(trainer):
        trainer.train(30 * 256)
        trainer.close()

    again = {"objective": type(objective), "data": options.get("data"), "progress": False}
    return Kind(start, lambda folder: finish(up.Trainer.resume(folder, **again)), is_exact)


def recorded():
    rng, ends = np.random.default_rng(0), np.arange(50) == 49
    return [
        {"observations": rng.normal(size=(51, 4)), "actions": rng.integers(2, size=50), "rewards": rng.random(50)}
        | {"terminations": ends, "truncations": np.zeros(50, bool)}
        for _ in range(40)
    ]


def generator():
    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS[1:], k=rng.randint(2, 8))) for _ in range(200)]
    sizes = {"size": 16, "mle_epochs": 6, "rounds": 12, "round_size": 16}
    return Kind(
        lambda folder: up.text.fit(lines, **sizes, seed=0, run_dir=folder, progress=False),
        lambda folder: up.text.resume(folder, progress=False),
    )


def tuning(model):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="dog"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(model)
    shape = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).save_pretrained(model)
    given = {"reward": lambda prompt, completion: completion.count("bee"), "progress": False}
    return Kind(
        lambda folder: up.text.tune(model, WORDS[1:], **given, steps=20, max_new_tokens=5, seed=0, run_dir=folder),
        lambda folder: up.text.resume(folder, **given),
    )


def selection():
    def encoder(texts):
        return np.array([np.random.default_rng(zlib.crc32(text[:3].encode())).normal(size=5) for text in texts])

    examples = [up.prompts.Example(f"{WORDS[1 + i % 4]} {i}", WORDS[1 + i % 4]) for i in range(80)]
    given = {"reward": lambda question, shots: float(shots[0].output == question.output), "encoder": encoder}
    parts = {"pool": examples[:8], "train": examples[8:64], "dev": examples[64:]}
    learning = up.prompts.Learning(rounds=15, episodes=16, updates=8)
    return Kind(
        lambda folder: up.prompts.fit(**parts, **given, learning=learning, seed=0, run_dir=folder, progress=False),
        lambda folder: up.prompts.resume(folder, **given, progress=False),
    )


def kinds(scratch):
    ppo, awr = up.PPO(epochs=2), up.AWR(batches=4, replay_steps=1024)
    return {
        "memory": agents("upswing/StatelessCartPole-v0", ppo, SMALL(memory="lstm")),
        "replay": agents("upswing/Pendulum-v1", awr),
        "team": agents("upswing/TrafficJunctionEasy-v0", up.IMPALA(), SMALL(comm=up.CommNet())),
        "own-objective": agents("upswing/CartPole-v1", Own(epochs=2)),
        "league": agents("upswing/LeducPoker-v0", ppo, SMALL(), league=up.League(size=4, every=3), policies="separate"),
        "recorded": agents("upswing/CartPole-v1", awr, data=recorded()),
        "pool": agents("CartPole-v1", ppo, vector="pool", is_exact=False),
        "generator": generator(),
        "tuning": tuning(scratch / "model"),
        "prompts": selection(),
    }


def go_on(kind, folder):
    warnings.simplefilter("ignore", up.UpswingWarning)
    warnings.filterwarnings("error", ".*damaged")  # Falling back to an earlier checkpoint counts as a loss.
    (kind.resume if (folder / "config.json").exists() else kind.start)(folder)


def saved_count(folder):
    """The number of the newest checkpoint, which must be whole."""
    if not (folder / "config.json").exists() or not (saved := (run := RunFolder.open(folder)).checkpoints()):
        return 0
    run.load()
    return int(saved[0].name.rpartition("-")[2])


def outcome(folder, is_exact):
    """Every array of the last checkpoint but observations, and every logged metric that is not a time."""
    run = RunFolder.open(folder)
    if not is_exact:
        return [line["updates"] for line in run.metrics()]
    # A rollout's rows that no step uses keep whatever an earlier one left there, which a resumed run never saw.
    leaves = [leaf for path, leaf in tree_leaves_with_path(run.load()) if not keystr(path).endswith("['obs']")]
    leaves = [leaf.float() if getattr(leaf, "dtype", None) is torch.bfloat16 else leaf for leaf in leaves]
    arrays = [np.asarray(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | np.ndarray)]
    lines = [{name: value for name, value in line.items() if "second" not in name} for line in run.metrics()]
    return sorted(array.tobytes() for array in arrays), lines


def kill_and_resume(kind, scratch, wanted):
    """The kills, those that left a file half written, the runs, and those whose outcome changed."""
    rng, fork = random.Random(0), multiprocessing.get_context("fork")
    for name in ("warm", "whole"):
        began = time.perf_counter()
        with warnings.catch_warnings():
            go_on(kind, scratch / name)
    seconds, whole = time.perf_counter() - began, outcome(scratch / "whole", kind.is_exact)
    kills = in_writes = runs = changed = 0
    while kills < wanted:
        folder, saved, is_over = scratch / f"cut-{runs}", 0, False
        while not is_over:
            process = fork.Process(target=go_on, args=(kind, folder))
            process.start()
            process.join(rng.uniform(0, seconds / 2) if kills < wanted else None)
            process.kill()
            process.join()
            assert process.exitcode in (0, -9), "The run could not be resumed."
            is_over, before, saved = process.exitcode == 0, saved, saved_count(folder)
            assert saved >= before, "A checkpoint was lost."
            kills, in_writes = kills + (not is_over), in_writes + (not is_over and any(folder.rglob(".*.partial")))
        runs, changed = runs + 1, changed + (outcome(folder, kind.is_exact) != whole)
    return kills, in_writes, runs, changed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("error", up.UpswingWarning)
    loop.SAVE_PERIOD, loop.SAVE_SHARE = 0, math.inf  # Every step is saved, so that many kills land inside a write.
    loop.draw_run = lambda run: None  # Or most would land in drawing the curves.
    with tempfile.TemporaryDirectory() as scratch:
        chosen = {name: kind for name, kind in kinds(Path(scratch)).items() if name in (arguments.only or [name])}
        print_head("Kind", "Kills", "With a file half written", "Runs", "Runs whose outcome changed")
        for name, kind in chosen.items():
            print_row(name, *kill_and_resume(kind, Path(scratch, name), math.ceil(arguments.kills / len(chosen))))


if __name__ == "__main__":
    main()
