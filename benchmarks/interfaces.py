"""The public functions and commands that no other benchmark times, on a small and a large input, worst first.

Each stands against a peer's call for the same job or, where there is none, against a part of the job that nothing can
avoid. The two take turns on one core. Commands are whole processes, and their floor is the imports that they need.

    python benchmarks/interfaces.py [--only losses agents runs checks text tuning prompts commands]
"""

import argparse
import copy
import csv
import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from functools import partial
from pathlib import Path

import gymnasium
import minari
import numpy as np
import torch
import transformers
from gymnasium.utils.env_checker import check_env
from measure import median_seconds, print_head, print_row, use_one_core, write_bytecode
from minari.data_collector import EpisodeBuffer
from nltk.translate.bleu_score import sentence_bleu
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch.distributions import Categorical

import upswing as up
from upswing import doctor, losses, prompts, returns, text
from upswing.export import export_onnx

SECONDS, MODEL, SB3 = 0.6, "distilbert/distilgpt2", "Stable-Baselines3"
FRESH = map("out-{}".format, itertools.count())


def clock():
    """CPU time, with that of finished child processes."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def loss_cases(steps, batch, actions):
    logits, action = torch.randn(steps, batch, actions, requires_grad=True), torch.randint(actions, (steps, batch))
    advantage, reward, value, next_value = torch.randn(4, steps, batch)
    old, (terminated, truncated) = -torch.rand(steps, batch), torch.rand(2, steps, batch) < 0.01
    transitions, size = (reward, value, next_value, terminated, truncated), f"{steps}x{batch}x{actions}"

    def taken():
        return Categorical(logits=logits, validate_args=False).log_prob(action)

    def with_entropy():
        choice = Categorical(logits=logits, validate_args=False)
        return (choice.log_prob(action) + choice.entropy()).mean()

    def clipped(ratio):
        return torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)

    def weights():
        return ((advantage - advantage.mean()) / advantage.std()).exp().clamp(max=20)

    def weighted():
        return -(advantage * taken()).mean()

    def backward(loss):
        return lambda: torch.autograd.grad(loss(), logits)

    pairs = {
        "log_prob": (lambda: losses.log_prob(logits, action).mean(), lambda: taken().mean()),
        "log_prob_and_entropy": (lambda: torch.add(*losses.log_prob_and_entropy(logits, action)).mean(), with_entropy),
        "reinforce_loss": (lambda: losses.reinforce_loss(logits, action, advantage), weighted),
        "ppo_loss": (
            lambda: losses.ppo_loss(logits, action, advantage, old),
            lambda: -clipped((taken() - old).exp()).mean(),
        ),
        "awr_loss": (lambda: losses.awr_loss(logits, action, advantage, beta=1), lambda: -(weights() * taken()).mean()),
        "vtrace_loss": (lambda: losses.vtrace_loss(logits, action, *transitions, old, gamma=0.99).policy, weighted),
    }
    for name, (ours, plain) in pairs.items():
        yield f"`{name}`, with backward", size, backward(ours), "Plain torch", backward(plain)
    new = old.clone().requires_grad_()
    pairs = {
        "policy_loss": (lambda: losses.policy_loss(new, advantage), lambda: -(new * advantage).mean()),
        "awr_weights": (lambda: losses.awr_weights(advantage, beta=1), weights),
        "clipped_surrogate": (lambda: losses.clipped_surrogate(old, advantage, 0.2), lambda: clipped(old)),
        "effective_sample_share": (
            lambda: losses.effective_sample_share(old),
            lambda: old.sum() ** 2 / (old.numel() * old.square().sum()),
        ),
    }
    for name, (ours, plain) in pairs.items():
        yield f"`{name}`", f"{steps}x{batch}", ours, "Plain torch", plain
    gae = partial(returns.gae, *transitions, gamma=0.99, lam=0.95)
    yield "`upgo`", f"{steps}x{batch}", partial(returns.upgo, *transitions), "`gae`", gae
    ours = partial(returns.lambda_returns, *transitions, gamma=0.99, lam=0.95)
    yield "`lambda_returns`", f"{steps}x{batch}", ours, "`gae`", gae


def pair_of_agents(env, width, **options):
    trainer = up.Trainer(env, None, up.Network((width, width)), seed=0, progress=False, **options)
    return trainer, PPO("MlpPolicy", make_vec_env(env, 16), policy_kwargs={"net_arch": [width, width]}, seed=0)


def agent_cases(env, episodes):
    trainer, peer = pair_of_agents(env, 64)
    agent, size = trainer.agent(), f"{episodes:,} episodes of {env}"

    def collect():
        played, buffers = gymnasium.make(env), []
        for seed in range(episodes):
            seen, steps = [played.reset(seed=seed)[0]], []
            while not (steps and any(steps[-1][2:])):
                obs, *outcome, _ = played.step(action := agent.act(seen[-1], greedy=False))
                seen.append(obs)
                steps.append((action, *outcome))
            buffers.append(EpisodeBuffer(seed, seed, None, np.array(seen), *map(np.array, zip(*steps, strict=True))))
        return buffers

    def write():
        minari.create_dataset_from_buffers(f"{next(FRESH)}-v0", collect(), env)

    moves = []  # Ours, so that the peer's episodes are as long. They are found while it warms up.

    def evaluate():
        turns = itertools.count()

        class Same:
            def predict(self, obs, **_):
                peer.predict(obs, deterministic=True)
                if (turn := next(turns)) == len(moves):
                    moves.append(agent.act_batch(obs))
                return moves[turn], None

        evaluate_policy(Same(), make_vec_env(env, min(episodes, 16), seed=0), episodes)

    yield "`evaluate`", size, partial(up.evaluate, agent, env, episodes=episodes), SB3, evaluate
    record = partial(up.record, agent, env, episodes=episodes, seed=0)
    yield "`record`", size, record, "A loop of `act`", collect
    yield "`record` to a folder", size, lambda: record(next(FRESH)), "That loop, and Minari", write
    record(folder := next(FRESH))

    def read():
        return list(minari.MinariDataset(next(Path(folder).rglob("metadata.json")).parent).iterate_episodes())

    yield (
        "`Trainer(data=...)`",
        size,
        lambda: up.Trainer(None, up.AWR(), data=folder, progress=False),
        "Minari's reading",
        read,
    )


def run_cases(width):
    env, size = "CartPole-v1", f"Width {width:,}"
    trainer, peer = pair_of_agents(env, width, run_dir=(folder := next(FRESH)), rollout_steps=8)
    trainer.step()
    peer.policy.evaluate_actions(torch.zeros(2, 4), torch.zeros(2))[0].sum().backward()
    peer.policy.optimizer.step()  # So that both have an optimizer's state to save.
    agent, obs = trainer.agent(), np.zeros(4, np.float32)

    def peers(function):
        return torch.no_grad()(lambda: function(peer.policy.obs_to_tensor(obs)[0]).numpy())

    chances = peers(lambda obs: peer.policy.get_distribution(obs).distribution.probs)
    yield "`agent.probabilities`", size, lambda: agent.probabilities(obs), SB3, chances
    yield "`agent.value`", size, lambda: agent.value(obs), SB3, peers(peer.policy.predict_values)
    yield "`trainer.agent`", size, trainer.agent, "`deepcopy`", lambda: copy.deepcopy(trainer.policy)
    yield "`trainer.save`", size, trainer.save, SB3, lambda: peer.save("peer")
    trainer.close()
    yield "`load` and an `act`", size, lambda: up.load(folder).act(obs), SB3, lambda: PPO.load("peer").predict(obs)
    resume = partial(up.Trainer.resume, folder, progress=False)
    yield "`Trainer.resume`", size, lambda: resume().close(), SB3, lambda: PPO.load("peer", make_vec_env(env, 16))
    ours = partial(up.Trainer, env, None, up.Network((width, width)), seed=0)
    theirs = partial(PPO, "MlpPolicy", policy_kwargs={"net_arch": [width, width]})
    yield "`Trainer`", size, ours, SB3, lambda: theirs(make_vec_env(env, 16))
    actor = torch.nn.Sequential(peer.policy.mlp_extractor.policy_net, peer.policy.action_net).eval()
    plain = partial(torch.onnx.export, actor, (torch.zeros(2, 4),), "plain.onnx", verbose=False)
    yield "`export_onnx`", size, partial(export_onnx, agent, "ours.onnx"), "`torch.onnx.export`", plain


def check_cases(env, steps):
    def peer():
        made = gymnasium.make(env)
        check_env(made.unwrapped, skip_render_check=True)
        made.reset(seed=0)
        for _ in range(steps):
            obs, _, *ends, _ = made.step(made.action_space.sample())
            if not made.observation_space.contains(obs) or any(ends):
                made.reset()

    ours = partial(doctor.check_env, env, steps=steps)
    yield "`check_env`", f"{steps:,} steps of {env}", ours, "Gymnasium's check, and the steps", peer


def sentences(count, seed=0):
    """Words of falling frequency, as in real text."""
    draw, words = random.Random(seed), [f"w{rank}" for rank in range(2000)]
    weights = [*itertools.accumulate(1 / (rank + 1) for rank in range(len(words)))]
    return [" ".join(draw.choices(words, cum_weights=weights, k=draw.randint(5, 15))) for _ in range(count)]


def small_generator(folder):
    return text.fit(sentences(2000), mle_epochs=1, rounds=0, seed=0, progress=False, run_dir=folder)


def text_cases(count):
    lines, generator, size = sentences(count, 1), small_generator(folder := next(FRESH)), f"{count:,} lines"
    tokens, few = [line.split() for line in lines], [line.split() for line in sentences(20)]
    plain = torch.nn.ModuleList([torch.nn.Embedding(2000, 32), torch.nn.LSTM(32, 32), torch.nn.Linear(32, 2000)])

    @torch.no_grad()
    def write():
        token, state = torch.zeros(1, count, dtype=torch.long), None
        for _ in range(15):
            hidden, state = plain[1](plain[0](token), state)
            token = plain[2](hidden[0]).softmax(-1).multinomial(1).T

    @torch.no_grad()
    def score():
        for part in torch.zeros(15, count, dtype=torch.long).split(64, 1):
            torch.nn.functional.cross_entropy(plain[2](plain[1](plain[0](part))[0]).flatten(0, 1), part.flatten())

    def nltk(samples):
        return [sentence_bleu(tokens, each, [0.2] * 5) for each in samples]

    yield "`text.bleu`", size, lambda: text.bleu(few, tokens), "NLTK", lambda: nltk(few)
    yield "`text.self_bleu`", size, lambda: text.self_bleu(tokens), "NLTK, on 20 of them", lambda: nltk(few)
    yield "`Generator.sample`", size, lambda: generator.sample(count, seed=0), "A plain LSTM of 32", write
    yield "`Generator.nll`", size, lambda: generator.nll(lines), "A plain LSTM of 32", score
    yield "`text.load`", "A small generator", lambda: text.load(folder), "`sample(100)`", lambda: generator.sample(100)


def tuning_cases(count):
    given = {"steps": 1, "batch_size": 2, "max_new_tokens": 4, "seed": 0, "progress": False}
    tuned = text.tune(
        MODEL, ["One day", "It was"], lambda _, answer: len(answer), **given, run_dir=(run := next(FRESH))
    )
    ids = tuned.tokenizer(["One day"] * count, return_tensors="pt")
    sample = partial(tuned.sample, "One day", count, max_new_tokens=16)
    generate = partial(tuned.model.generate, **ids, max_new_tokens=16, do_sample=True, top_k=0, pad_token_id=0)
    yield "`TunedModel.sample`", f"{count} of 16 tokens", sample, "`generate`", generate

    def load():
        ids = transformers.AutoTokenizer.from_pretrained(MODEL)("One", return_tensors="pt")
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL).generate(**ids, max_new_tokens=1)

    if count == 1:
        yield "`save_pretrained`", MODEL, *against_transformers(tuned.save_pretrained, tuned.model.save_pretrained)
        yield "`text.load` and a token", MODEL, lambda: text.load(run).sample(max_new_tokens=1), "transformers", load


def against_transformers(ours, theirs):
    return lambda: ours(next(FRESH)), "transformers", lambda: theirs(next(FRESH))


def hashed(texts):
    """An encoder that costs little, so that it hides nothing."""
    vectors = np.zeros((len(texts), 384), np.float32)
    for vector, each in zip(vectors, texts, strict=True):
        vector[[zlib.crc32(word.encode()) % 384 for word in each.split()]] = 1
    return vectors


def examples(count, seed):
    return [prompts.Example(line, line.split()[0][:2]) for line in sentences(count, seed)]


def write_examples(count, seed=0):
    rows, name = [{"input": each.input, "output": each.output} for each in examples(count, seed)], next(FRESH)
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path(f"{name}.csv").write_text("input,output\n" + "\n".join(",".join(row.values()) for row in rows))
    return Path(f"{name}.jsonl"), Path(f"{name}.csv")


def copies_the_label(question, shots):
    return float(shots[0].output == question.output)


def prompt_cases(count):
    (lines, table), size = write_examples(50 * count), f"{50 * count:,} rows"
    read = prompts.read_examples
    plain = partial(map, json.loads)
    yield "`read_examples`", size, partial(read, lines), "`json`", lambda: [*plain(lines.read_text().splitlines())]
    plain = csv.DictReader
    yield "`read_examples`", size, partial(read, table), "`csv`", lambda: [*plain(table.read_text().splitlines())]

    pool, questions, size = examples(count, 1), sentences(500, 3), f"A pool of {count:,}"
    given = {"encoder": hashed, "seed": 0, "progress": False, "max_calls": 400, "run_dir": (run := next(FRESH))}
    selector = prompts.fit(pool, examples(100, 2), copies_the_label, **given)
    selector.method, keys = "learnt", torch.from_numpy(hashed([each.input for each in pool]))

    def nearest(texts):
        return [pool[k] for k in (torch.from_numpy(hashed(texts)) @ keys.T).argmax(1).tolist()]

    peer = "Nearest neighbour"
    yield "`Selector.select`", size, lambda: selector.select(questions[0]), peer, lambda: nearest(questions[:1])
    yield "`Selector.prompt`", size, lambda: selector.prompt(questions[0]), peer, lambda: nearest(questions[:1])
    yield "`select_many` of 500", size, lambda: selector.select_many(questions), peer, lambda: nearest(questions)
    ours, texts = partial(prompts.load, run, encoder=hashed), [each.input for each in pool]
    yield "`prompts.load`", size, ours, "Encoding the pool and 500 more", lambda: hashed(texts + questions)


def command_cases(steps):
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    def case(command, *arguments, needs="torch, gymnasium"):
        def ours():
            given = [each() if callable(each) else each for each in arguments]
            return python("-m", "upswing", *command.split(), *given)()

        return f"`upswing {command}`", size, ours, f"`import {needs}`", python("-c", f"import {needs}")

    groups, size = [next(FRESH), next(FRESH)], f"Runs of {steps:,} steps"
    for group, seed in itertools.product(groups, range(3)):
        sizes = {"num_envs": 16, "rollout_steps": 16, "progress": False, "seed": seed}
        up.Trainer("CartPole-v1", up.PPO(epochs=1), **sizes, run_dir=f"{group}/{seed}").train(steps)
    yield case("plot", *groups, "--out", "curves.png", needs="matplotlib.figure, matplotlib.backends.backend_agg")
    yield case("compare", *groups, needs="numpy")
    run = f"{groups[0]}/0"
    yield case("eval", run)
    if steps > 10_000:
        return
    yield case("record", run, FRESH.__next__, needs="torch, minari")
    yield case("export", run, "ours.onnx", needs="torch.onnx, torch._dynamo, onnxscript")
    yield case("resume", run, "--steps", itertools.count(2 * steps, 256).__next__)
    up.Trainer("upswing/ConnectFour-v0", seed=0, progress=False, run_dir=(game := next(FRESH))).train(steps)
    yield case("match", game, "random")
    yield case("doctor", "--env", "CartPole-v1")
    size = ""
    yield from (
        case(f"{name} --help", needs="tyro") for name in ("train", "eval", "sweep", "text tune", "prompts train")
    )
    small_generator(generator := next(FRESH))
    Path("unseen.txt").write_text("\n".join(sentences(2000, 1)))
    yield case("text sample", generator, needs="torch")
    yield case("text eval", generator, "unseen.txt", "--samples", 200, needs="torch, matplotlib.figure")
    prompts.fit(examples(20, 1), examples(50, 2), copies_the_label, max_calls=200, progress=False, run_dir="selector")
    yield case("prompts select", "selector", "w1 w2", needs="sentence_transformers")
    yield case("prompts pool", "selector", needs="torch")


GROUPS = {
    "losses": (loss_cases, (64, 32, 16), (256, 256, 256)),
    "agents": (agent_cases, ("CartPole-v1", 10), ("CartPole-v1", 1000), ("LunarLander-v3", 100)),
    "runs": (run_cases, (64,), (1024,)),
    "checks": (check_cases, ("CartPole-v1", 1000), ("Hopper-v5", 10_000)),
    "text": (text_cases, (100,), (5000,)),
    "tuning": (tuning_cases, (1,), (32,)),
    "prompts": (prompt_cases, (20,), (2000,)),
    "commands": (command_cases, (5000,), (1_000_000,)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    use_one_core()
    warnings.simplefilter("ignore")
    write_bytecode()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MINARI_DATASETS_PATH"] = scratch
        for cases, *sizes in map(GROUPS.get, parser.parse_args().only):
            for name, size, ours, peer, theirs in itertools.chain.from_iterable(itertools.starmap(cases, sizes)):
                own, other = median_seconds(ours, theirs, within=SECONDS, clock=clock)
                rows.append((own / other, name, size, f"{own * 1e3:.4g}", peer, f"{other * 1e3:.4g}"))
                print(*rows[-1][1:], f"{own / other:.2f}", sep=" | ", file=sys.stderr, flush=True)
    print_head("Call", "Input", "ms", "Against", "ms", "Our time over theirs")
    for ratio, *cells in sorted(rows, reverse=True):
        print_row(*cells, f"{ratio:.2f}")


if __name__ == "__main__":
    main()
