"""The text generator's hot paths against plain torch, and their growth with the corpus.

    python benchmarks/text_speed.py

Times are CPU seconds on one thread. Each case has a process to itself, so that its peak memory is its own.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from upswing import text
from upswing.text.seqgan.corpus import Corpus, Sequences, Vocabulary, after_start
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import SeqGAN
from upswing.text.seqgan.rewards import token_rewards
from upswing.text.seqgan.sampling import prefix_states, sample

BATCH, COMPLETIONS, LENGTH, VOCABULARY = 64, 16, 20, 5000


def paper_sized() -> tuple[LanguageModel, torch.Tensor]:
    words = [str(token) for token in range(VOCABULARY)]
    corpus = Corpus(Vocabulary(words, "word"), Sequences.of([range(1, LENGTH + 1)]), Sequences.of([]))
    model = LanguageModel(corpus, SeqGAN(embedding_size=32, size=32))
    return model, sample(model, BATCH, np.random.default_rng(0))


def zipf_lines(count: int, vocabulary: int) -> list[str]:
    rng, weights = np.random.default_rng(count), 1 / np.arange(1, vocabulary + 1)
    tokens = rng.choice(vocabulary, (count, LENGTH), p=weights / weights.sum())
    return [" ".join(map(str, row[: rng.integers(5, LENGTH)])) for row in tokens]


def timed(work: Callable[[], Any], repeats: int = 1) -> float:
    began = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - began) / repeats


def completions() -> float:
    model, tokens = paper_sized()
    rng = np.random.default_rng(0)
    return timed(lambda: token_rewards(model, tokens, lambda x: x[-1], completions=COMPLETIONS, rng=rng), 3)


@torch.no_grad()
def plain_completions() -> float:
    """A loop that also starts from cached states. Its 190 steps are all alike, so a tenth of them are timed."""
    model, tokens = paper_sized()
    tokens = tokens.repeat_interleave(COMPLETIONS, dim=1)
    start = tuple(part[1] for part in prefix_states(model, tokens))

    def first_prefix() -> None:
        token, state = tokens[0], start
        for _ in range(1, LENGTH):
            hidden, state = model.cell(model.embedding(token), state)
            token = torch.multinomial(model.output(hidden).softmax(-1), 1)[:, 0]

    return timed(first_prefix) * sum(range(LENGTH)) / (LENGTH - 1)


def likelihood(fused: bool) -> float:
    model, tokens = paper_sized()

    def plain() -> torch.Tensor:
        hidden, _ = model.cell.scan(model.embedding(after_start(tokens)[:-1]), model.initial_state(BATCH))
        return torch.nn.functional.cross_entropy(model.output(hidden).flatten(0, 1), tokens.flatten())

    def step() -> None:
        (model.loss(tokens) if fused else plain()).backward()

    step()
    return timed(step, 20)


def bleu(ours: bool) -> float:
    """Seconds per sample against 10,000 references. NLTK is timed on three samples."""
    samples, references = ([line.split() for line in zipf_lines(n, VOCABULARY)] for n in (10_001, 10_000))
    if ours:
        return timed(lambda: text.bleu(samples[1:], references)) / 10_000
    smoothing = SmoothingFunction().method1
    return timed(lambda: [sentence_bleu(references, s, (0.2,) * 5, smoothing) for s in samples[:3]]) / 3


def training(count: int) -> float:
    """Reading, an epoch of the generator and one of the discriminator, and a round."""
    options = {"mle_epochs": 1, "discriminator_epochs": 1, "rounds": 1, "size": 32, "embedding_size": 32}
    text.fit(zipf_lines(100, 500), seed=0, progress=False, **options)
    lines = zipf_lines(count, 500)
    return timed(lambda: text.fit(lines, seed=0, progress=False, **options))


def _measured(case: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    seconds, peak = case(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(case: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    """CPU seconds, and the whole process's peak megabytes."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measured, (case, *arguments))


def report(title: str, first: tuple[float, float], second: tuple[float, float]) -> None:
    sides = (f"{seconds:.3g} s and {megabytes:,.0f} MB" for seconds, megabytes in (first, second))
    print(f"{title}: {' / '.join(sides)}, {first[0] / second[0]:,.1f}x the time", flush=True)


if __name__ == "__main__":
    report("Completions, plain / Upswing", measure(plain_completions), measure(completions))
    report("Pretraining's gradient, plain / Upswing", measure(likelihood, False), measure(likelihood, True))
    report("BLEU of a sample, NLTK / Upswing", measure(bleu, False), measure(bleu, True))
    report("Training, 50,000 / 5,000 lines", measure(training, 50_000), measure(training, 5_000))
