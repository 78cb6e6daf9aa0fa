"""SeqGAN's synthetic task, with the controls that say what the adversarial rounds are worth.

    python benchmarks/text_oracle.py [--oracle oracle.npz] [--plot oracle.png]

A random LSTM, the oracle, writes the data and then judges samples by their NLL. Training never sees it: every
arm runs a fixed schedule from one pretrained generator, and is judged once, at its end. `oracle.npz` holds
the float32 arrays that `Oracle` lists, laid out `[in, out]`. Without it, an oracle is drawn from N(0, 1).
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from text_arms import Pretraining
from torch import Tensor

from upswing.text.seqgan.corpus import Corpus, Sequences, Vocabulary, after_start
from upswing.text.seqgan.discriminators import log_odds
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import SeqGAN
from upswing.text.seqgan.sampling import sample_chunks

VOCABULARY, LENGTH, SIZE = 5000, 20, 32
TRAIN, HELD_OUT, SAMPLES = 10_000, 2_000, 5_000
TEMPERATURES = (1.0, 0.95, 0.9, 0.8)
PAPER = 8.736
DATA_SEED = 100  # `--seed` changes the training, and leaves the task as it is.

# As in the paper, pretraining runs far past its best held-out epoch, and there is no baseline.
CONFIG = SeqGAN(
    embedding_size=SIZE,
    size=SIZE,
    mle_epochs=40,
    mle_average=0,
    group_by_length=False,
    patience=0,
    discriminator_epochs=3,
    discriminator_steps=1,
    rounds=400,
    round_size=4,
    lr=3e-3,
    completions=4,
    baseline=False,
    kl_weight=0,
    repeat_penalty=0,
)
ARMS = {
    "SeqGAN": {},
    "constant reward": {"discriminator": "none", "reward": lambda _: 1.0, "completions": 0},
    "10 more epochs of pretraining": {"mle_epochs": CONFIG.mle_epochs + 10, "rounds": 0},
}


class Oracle:
    """The authors' target LSTM, in plain torch so that it shares no code with what it judges."""

    def __init__(self, path: Path | None, seed: int) -> None:
        shapes = {"embedding": (VOCABULARY, SIZE), "W_out": (SIZE, VOCABULARY), "b_out": (VOCABULARY,)}
        for gate in "ifoc":
            shapes |= {f"W_{gate}": (SIZE, SIZE), f"U_{gate}": (SIZE, SIZE), f"b_{gate}": (SIZE,)}
        rng = np.random.default_rng(seed)
        arrays = np.load(path) if path else {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        self.weights = {name: torch.from_numpy(arrays[name]).float() for name in shapes}

    def step(self, token: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        w, x = self.weights, self.weights["embedding"][token]
        i, f, o, g = (x @ w[f"W_{gate}"] + h @ w[f"U_{gate}"] + w[f"b_{gate}"] for gate in "ifoc")
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return torch.addmm(w["b_out"], h, w["W_out"]), h, c

    def sample(self, count: int, rng: np.random.Generator) -> Sequences:
        """As Upswing's ids, which are the oracle's plus one."""
        tokens = torch.zeros(LENGTH + 1, count, dtype=torch.int64)
        for batch in tokens.split(100, dim=1):
            h = c = torch.zeros(batch.shape[1], SIZE)
            for t in range(LENGTH):
                logits, h, c = self.step(batch[t], h, c)
                cumulative = logits.softmax(-1).cumsum(-1)
                uniform = torch.from_numpy(rng.random((len(h), 1), np.float32))
                batch[t + 1] = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0]
        return Sequences.of((tokens[1:].T + 1).tolist())

    def nll(self, tokens: Tensor) -> Tensor:
        """The mean NLL of a token in each sequence of Upswing's ids: `[T, N] -> [N]`."""
        means = []
        for batch in (tokens - 1).split(100, dim=1):
            h = c = torch.zeros(batch.shape[1], SIZE)
            total = torch.zeros(len(h))
            for previous, token in zip(after_start(batch)[:-1], batch, strict=True):
                logits, h, c = self.step(previous, h, c)
                total += torch.nn.functional.cross_entropy(logits, token, reduction="none")
            means.append(total / LENGTH)
        return torch.cat(means)


def samples(model: LanguageModel, temperature: float = 1.0) -> Tensor:
    return torch.cat(list(sample_chunks(model, SAMPLES, np.random.default_rng(0), temperature=temperature)), 1)


def draw_plot(curve: np.ndarray, arms: dict[str, tuple[float, float]], path: Path) -> None:
    """`curve` has a row for each of `TEMPERATURES`. It and `arms` hold oracle NLL, then held-out NLL."""
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="held-out NLL", ylabel="oracle NLL", title="Lower is better on both axes")
    axes.plot(curve[:, 1], curve[:, 0], "o-", color="gray", markersize=4, label="pretrained, by temperature")
    for temperature, point in zip(TEMPERATURES, curve, strict=True):
        axes.annotate(f"{temperature:g}", point[::-1], (5, 3), textcoords="offset points", size=8)
    for (name, point), marker in zip(arms.items(), "sD^", strict=True):
        axes.plot(*point[::-1], marker, label=name)
    axes.axhline(PAPER, color="black", linestyle=":", label="the paper's SeqGAN")
    axes.legend(loc="lower left", fontsize=9)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--oracle", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    oracle, rng = Oracle(flags.oracle, DATA_SEED), np.random.default_rng([DATA_SEED, 1])
    train, held_out = oracle.sample(TRAIN, rng), oracle.sample(HELD_OUT, rng)
    vocabulary = Vocabulary([str(token) for token in range(VOCABULARY)], "word")
    pretraining = Pretraining(Corpus(vocabulary, train, Sequences.of([])), CONFIG, flags.seed)
    pretrained = pretraining.training.pretrained
    print(f"Pretraining both networks: {pretraining.seconds:.0f} CPU s", flush=True)

    points = []
    for temperature in TEMPERATURES:
        tokens = samples(pretrained, temperature)
        nll = oracle.nll(tokens)
        points.append((float(nll.mean()), pretrained.nll(held_out, temperature=temperature)))
        print(f"pretrained at {temperature}: oracle NLL {points[-1][0]:.3f}, held-out {points[-1][1]:.3f}")
        if temperature == 1:
            agreement = np.corrcoef(log_odds(pretraining.training.discriminator, tokens).sigmoid(), -nll)[0, 1]
            print(f"  correlation of the discriminator's score with the oracle's: {agreement:.2f}")
    curve, arms = np.array(points), {}

    for name, options in ARMS.items():
        generator, seconds = pretraining.branch(**options)
        nll = oracle.nll(samples(generator.model))
        arms[name] = mean, held = float(nll.mean()), generator.model.nll(held_out)
        error = nll.std() / SAMPLES**0.5
        print(f"{name}: oracle NLL {mean:.3f} +- {error:.3f}, held-out {held:.3f}, {seconds:.0f} CPU s in all")
        if curve[-1, 0] < mean < curve[0, 0]:
            equal = float(np.interp(mean, curve[::-1, 0], TEMPERATURES[::-1]))
            rival = oracle.nll(samples(pretrained, equal)).mean(), pretrained.nll(held_out, temperature=equal)
            print(f"  pretrained at {equal:.3f}: oracle NLL {rival[0]:.3f}, held-out {rival[1]:.3f}")
    print(f"The paper's SeqGAN: oracle NLL {PAPER}")
    if flags.plot:
        draw_plot(curve, arms, flags.plot)


if __name__ == "__main__":
    main()
