"""The time to pick examples from a pool of 10,000 once the question is embedded.

python benchmarks/prompts_select.py
"""

import statistics
import time
from functools import partial

import numpy as np
import torch

from upswing.prompts import Example, Learning, fit

POOL, WIDTH, QUESTIONS = 10_000, 384, 200


def median_milliseconds(work, inputs) -> float:
    times = []
    for item in inputs:
        began = time.process_time()
        work(item)
        times.append(time.process_time() - began)
    return 1000 * statistics.median(times)


def main() -> None:
    torch.set_num_threads(1)
    generator = np.random.default_rng(0)

    def encoder(texts: list[str]) -> np.ndarray:
        return generator.standard_normal((len(texts), WIDTH), dtype=np.float32)

    pool = [Example(f"example {i}", str(i % 2)) for i in range(POOL)]
    train = [Example(f"question {i}", str(i % 2)) for i in range(64)]
    questions, vectors = torch.from_numpy(encoder([""] * QUESTIONS)), torch.from_numpy(encoder([""] * POOL))
    floor = median_milliseconds(lambda question: (vectors @ question).argmax(), questions)
    print(f"bare nearest neighbour: {floor:.2f} ms")
    for shots in (1, 2, 4, 8):
        selector = fit(
            pool,
            train,
            lambda question, examples: question.output == examples[0].output,
            shots=shots,
            encoder=encoder,
            learning=Learning(rounds=1, episodes=64, updates=1),
            seed=0,
            progress=False,
        )
        selector.method = "learnt"  # One round does not beat nearest neighbour, and it is the policy that is timed.
        spent = median_milliseconds(partial(selector.select_embedded, "a new question"), questions)
        print(f"shots={shots}: {spent:.2f} ms, {spent / floor:.1f} times that")


if __name__ == "__main__":
    main()
