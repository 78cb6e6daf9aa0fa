"""What a discriminator is worth, against a lower temperature and a constant reward, on three tasks.

    python benchmarks/text_discriminator.py oracle oracle.npz
    python benchmarks/text_discriminator.py coco train.txt test.txt
    python benchmarks/text_discriminator.py molecules train.txt test.txt     # needs rdkit

All arms and seeds start from one pretrained LSTM, small enough to leave a discriminator faults to find. Each is
judged at its end on the quality of its samples and on its NLL of unseen text, which rises as diversity is lost. Its
rival is the pretrained generator, cooled until its NLL is the same. `--keep FOLDER` saves the pretraining.
"""

import argparse
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from measure import print_head, print_row

from upswing import UpswingWarning, text
from upswing.base.guards import Alerts
from upswing.text.seqgan.fitting import finish
from upswing.text.seqgan.training import GeneratorTraining

SAMPLES, TEMPERATURES = 2000, np.arange(1, 0.59, -0.025)
LARGE = {"rounds": 30, "round_size": 512, "lr": 3e-4}
ARMS = {
    "dense": {"discriminator": "generator", "batch_size": 256, "discriminator_steps": 1, **LARGE},
    "constant": {"reward": lambda _: 1.0, "baseline": False, **LARGE},
    "cnn": {"discriminator": "cnn"},
}


def oracle_task(path):
    from text_oracle import DATA_SEED, HELD_OUT, SIZE, TRAIN, Oracle

    oracle, rng = Oracle(path, DATA_SEED), np.random.default_rng([DATA_SEED, 1])
    train, test = ([" ".join(map(str, row)) for row in oracle.sample(count, rng)] for count in (TRAIN, HELD_OUT))

    def oracle_nll(samples):
        return float(oracle.nll(torch.tensor([list(map(int, sample.split())) for sample in samples]).T).mean())

    return train, test, oracle_nll, {"size": SIZE, "embedding_size": SIZE}


def coco_task(*paths):
    from text_coco import tokenised

    train, test = map(tokenised, paths)

    def bleu_4(samples):
        return text.bleu([sample.split() for sample in samples], [line.split() for line in test])[4]

    return train, test, bleu_4, {"size": 64}


def molecules_task(*paths):
    from text_molecules import valid_share

    train, test = (path.read_text().split() for path in paths)
    return train, test, valid_share, {"tokens": "char", "size": 64}


def pretrained(lines, folder, seed, **options):
    if not folder.exists():
        text.fit(lines, rounds=0, seed=seed, run_dir=folder, progress=False, **options)
    return text.load(folder)


def after_rounds(start, seed, reward=None, **options):
    config = text.SeqGAN(**start.model.shape, mle_epochs=0, **options)
    training = GeneratorTraining(start.corpus, config, seed=seed, alerts=Alerts(), reward=reward)
    training.start_from(start.model)
    return finish(training, None, progress=False).adversarial


def cooled_to(generator, test, nll):
    """The temperature, of 1 or less, at which the generator's NLL has risen to `nll`."""
    curve = []
    for temperature in TEMPERATURES:
        curve.append(generator.nll(test, temperature=temperature))
        if curve[-1] >= nll:
            break
    return float(np.interp(nll, np.maximum.accumulate(curve), TEMPERATURES[: len(curve)]))


def main():
    tasks = {"oracle": oracle_task, "coco": coco_task, "molecules": molecules_task}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", choices=ARMS, nargs="*", default=["dense", "constant"])
    parser.add_argument("--keep", type=Path)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UpswingWarning)

    (train, test, quality, options), rows = tasks[flags.task](*flags.files), defaultdict(list)
    test = test[:1000]

    def report(name, seed, *row):
        rows[name].append(row)
        print_row(name, seed, *(f"{value:.4g}" for value in row))

    print_head("Arm", "Seed", "CPU seconds", "Test NLL", quality.__name__, "Equal temperature", "Cooled to it")
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        start = pretrained(train, Path(flags.keep or scratch, flags.task), 0, mle_epochs=12, **options)
        report("pretrained", 0, time.process_time() - began, start.nll(test), quality(start.sample(SAMPLES, seed=0)))
        for seed in flags.seeds:
            for name in flags.arms:
                began = time.process_time()
                generator = after_rounds(start, seed, **ARMS[name])
                seconds, nll = time.process_time() - began, generator.nll(test)
                equal = cooled_to(start, test, nll)
                own, rival = generator.sample(SAMPLES, seed=seed), start.sample(SAMPLES, temperature=equal, seed=seed)
                report(name, seed, seconds, nll, quality(own), equal, quality(rival))
    for name, results in rows.items():
        print_row(name, "mean", *(f"{value:.4g}" for value in np.mean(results, axis=0)))


if __name__ == "__main__":
    main()
