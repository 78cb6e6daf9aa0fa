"""A generator of 64 on COCO captions, against Texygen's SeqGAN row, and what the two penalties prevent.

    python benchmarks/text_coco.py TRAIN TEST [--plot coco.png]

The files are Texygen's data/image_coco.txt and data/testdata/test_coco.txt (github.com/geek-ai/Texygen), which
are from the COCO Consortium's captions, CC BY 4.0. As there, lines are lower-cased and split by NLTK.
"""

import argparse
from pathlib import Path

import torch
from nltk.tokenize import NLTKWordTokenizer
from text_arms import Pretraining

from upswing import text
from upswing.base.guards import Alerts
from upswing.text.files import read_lines
from upswing.text.seqgan.corpus import read_corpus

SAMPLES, TEMPERATURES = 10_000, (0.7, 0.8, 0.9, 1.0)
TEXYGEN = "BLEU 0.745 0.498 0.294 0.180, self-BLEU 0.950 0.840 0.670 0.489"
CONFIG = text.SeqGAN(size=64, mle_average=0, group_by_length=False, completions=4)

# A discriminator that stops learning, against a generator that learns fast, is a sure way to collapse.
RECKLESS = {"discriminator_steps": 0, "lr": 1e-2, "completions": 0}
PENALTIES = {"no penalty": {}} | {
    f"{name}={weight}": {name: weight} for name in ("kl_weight", "likelihood_weight") for weight in (0.02, 0.3)
}


def tokenised(path: Path) -> list[str]:
    tokenizer = NLTKWordTokenizer()
    return [" ".join(tokenizer.tokenize(line.lower())) for line in read_lines(path).values()]


def show(name: str, scores: text.Scores) -> None:
    bleu, self_bleu = (" ".join(f"{by[n]:.3f}" for n in range(2, 6)) for by in (scores.bleu, scores.self_bleu))
    print(
        f"{name} at {scores.temperature}: BLEU {bleu}, self-BLEU {self_bleu}, "
        f"test NLL {scores.nll:.3f}, copied {scores.copied:.1%}, distinct {scores.distinct:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    config, references = CONFIG, tokenised(flags.test)
    pretraining = Pretraining(
        read_corpus(tokenised(flags.train), config, seed=flags.seed, alerts=Alerts()), config, flags.seed
    )
    generator, seconds = pretraining.branch()
    print(f"Training: {seconds:.0f} CPU s. {SAMPLES:,} samples against {len(references):,} references.")
    print(f"Texygen's SeqGAN: {TEXYGEN}")
    curves = text.compare(generator, references, temperatures=TEMPERATURES, samples=SAMPLES)
    for name, curve in curves.items():
        for scores in curve:
            show(name, scores)
    if flags.plot:
        text.plot(curves, flags.plot)

    for name, penalty in PENALTIES.items():
        generator, _ = pretraining.branch(**RECKLESS, **penalty)
        show(name, text.evaluate(generator, references, samples=SAMPLES))
        print(f"  findings: {[finding.code for finding in generator.findings]}")


if __name__ == "__main__":
    main()
