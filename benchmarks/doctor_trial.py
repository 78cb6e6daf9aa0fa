"""Runs the doctor on each loop in `doctor_loops/`, as it stands and with each of its faults planted.

A fault counts as named if a finding has its code. Usage: python benchmarks/doctor_trial.py [LOOP ...]
"""

import ast
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from upswing.doctor.script import run_script


def faults_of(path):
    """The code of each fault, or None for a file that is no loop."""
    assignments = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign))
    return next((ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets) == "FAULTS"), None)


def examine(path, fault):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    outcome = run_script(path, [fault])
    return [finding.code for finding in outcome.report.findings], outcome


if __name__ == "__main__":
    torch.set_num_threads(1)
    counts = Counter()
    for path in sorted((Path(__file__).parent / "doctor_loops").glob("*.py")):
        if (faults := faults_of(path)) is None or (sys.argv[1:] and path.stem not in sys.argv[1:]):
            continue
        for fault, code in {"healthy": None, **faults}.items():
            codes, outcome = examine(path, fault)
            result = ("named" if code in codes else "missed") if code else ("false alarm" if codes else "silent")
            counts[result if outcome.ending == "finished" else outcome.ending] += 1
            remark = ", ".join(codes or outcome.report.recognised) or "not checked"
            print(f"{path.stem:<24}{fault:<32}{result:<13}{remark}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
