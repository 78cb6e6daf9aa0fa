"""The small generator on molecules, on its defaults: valid strings, and then steering toward drug-likeness (QED).

    python benchmarks/text_molecules.py train.txt [--seeds 0 1 2] [--mle-epochs N]

The file has one SMILES string a line. It needs rdkit. Samples are distinct if their molecules are, however spelt.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from measure import print_head, print_row
from rdkit import Chem, RDLogger
from rdkit.Chem import QED

from upswing import text

SAMPLES = 1000
RDLogger.DisableLog("rdApp.*")


def molecules(samples):
    return [molecule for molecule in map(Chem.MolFromSmiles, samples) if molecule]


def valid_share(samples):
    return len(molecules(samples)) / len(samples)


def qed(smiles):
    qed.calls += 1
    return sum(map(QED.qed, molecules([smiles])))


def report(name, seed, generator, began):
    seconds, samples = time.process_time() - began, generator.sample(SAMPLES, seed=0)
    valid = molecules(samples)
    shares = len(valid) / SAMPLES, len(set(map(Chem.MolToSmiles, valid))) / len(valid), generator.copied(samples)
    mean = statistics.mean(map(QED.qed, valid))
    print_row(name, seed, f"{seconds:.0f}", qed.calls, *(f"{share:.1%}" for share in shares), f"{mean:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--mle-epochs", type=int)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    print_head("", "Seed", "CPU seconds", "Calls of the reward", "Valid", "Distinct", "Copied", "Mean QED of the valid")
    for seed in flags.seeds:
        began, qed.calls = time.process_time(), 0
        fitted = text.fit(flags.train, tokens="char", mle_epochs=flags.mle_epochs, seed=seed, progress=False)
        report("adversarial", seed, fitted.adversarial, began)
        report("pretrained", seed, fitted.pretrained, began)
        began = time.process_time()
        report("steered", seed, text.steer(fitted.pretrained, qed, seed=seed, progress=False), began)


if __name__ == "__main__":
    main()
