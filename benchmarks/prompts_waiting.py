"""What concurrency is worth: a whole run of 400 calls to a model that takes 0.2 s over each.

python benchmarks/prompts_waiting.py [WORKERS ...]
"""

import sys
import time
import zlib

import numpy as np
import torch

from upswing.prompts import Example, FunctionModel, Learning, ModelReward, fit

CALLS, DELAY, KINDS, WIDTH = 400, 0.2, 20, 384
CENTRES = np.random.default_rng(0).standard_normal((KINDS, WIDTH))


def encoder(texts: list[str]) -> np.ndarray:
    noise = [np.random.default_rng(zlib.crc32(text.encode())).standard_normal(WIDTH) for text in texts]
    return CENTRES[[int(text.split()[1]) % KINDS for text in texts]] + 3 * np.array(noise)


def slow_copy(prompt: str) -> str:
    time.sleep(DELAY)
    return prompt.partition("Output: ")[2].partition("\n")[0]


def main() -> None:
    torch.set_num_threads(1)
    pool = [Example(f"example {i}", f"kind {i % KINDS}") for i in range(2 * KINDS)]
    train = [Example(f"question {i}", f"kind {i % KINDS}") for i in range(300)]
    for workers in map(int, sys.argv[1:] or ["8", "64"]):
        reward = ModelReward(FunctionModel(slow_copy, "slow", concurrency=workers))
        began, used = time.perf_counter(), time.process_time()
        fit(pool, train, reward, encoder=encoder, learning=Learning(train_calls=CALLS), seed=0, progress=False)
        took, used = time.perf_counter() - began, time.process_time() - used
        print(f"{workers} workers: {reward.calls} calls in {took:.1f} s, with {used:.1f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
