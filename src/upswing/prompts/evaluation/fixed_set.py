"""The search for the best fixed set of examples, by successive halving on the training questions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations, zip_longest

import numpy as np

from upswing.prompts.data.pool import Splits
from upswing.prompts.evaluation.methods import fixed_picks
from upswing.prompts.rewards.calls import CallLog

Picks = tuple[int, ...]
# A set is not dropped on fewer questions than this, if the calls allow it.
FIRST_QUESTIONS = 4


def best_fixed_set(
    splits: Splits,
    calls: CallLog,
    policy_picks: Sequence[Picks],
    on_progress: Callable[[int], None],
    *,
    budget: int,
    seed: int,
) -> Picks:
    """The winner of a race of `budget` calls at most, in which all sets answer the same questions.

    `policy_picks` are the learnt policy's picks for the training questions.
    """
    generator, shots = np.random.default_rng(seed), len(policy_picks[0])
    size = 1
    while (size + 1) * FIRST_QUESTIONS * math.ceil(math.log2(size + 1)) <= budget:
        size += 1
    survivors = _candidate_sets(splits, calls, policy_picks, size, generator)
    order = generator.permutation(splits.sizes["train"]).tolist()
    totals, left = dict.fromkeys(survivors, 0.0), budget
    while len(survivors) > 1 and order:
        each = left // math.ceil(math.log2(len(survivors))) // len(survivors)
        numbers, order = order[:each], order[each:]
        offered = splits.offered(numbers)
        batch = [call for picks in survivors for call in zip(numbers, fixed_picks(picks, offered, shots), strict=True)]
        rewards = calls.rewards(batch, partial(_after, on_progress, budget - left)).reshape(len(survivors), -1)
        for picks, total in zip(survivors, rewards[:, ~np.isnan(rewards).any(0)].sum(1), strict=True):
            totals[picks] += total
        left -= len(batch)
        survivors = sorted(survivors, key=totals.__getitem__, reverse=True)[: math.ceil(len(survivors) / 2)]
    return survivors[0]


def _after(on_progress: Callable[[int], None], before: int, done: int) -> None:
    on_progress(before + done)


def _candidate_sets(
    splits: Splits, calls: CallLog, policy_picks: Sequence[Picks], size: int, generator: np.random.Generator
) -> list[Picks]:
    """Up to `size` sets: in turn a common pick of the policy, one with a good record, and a random one."""
    records = defaultdict(list)
    for (_, picks), reward in calls.known.items():
        if not math.isnan(reward):
            records[picks].append(reward)
    mean = np.mean([reward for rewards in records.values() for reward in rewards] or [0.0])
    # Each record counts as if it had a few more average rewards, so that one lucky call does not lead.
    best_seen = sorted(records, key=lambda picks: -(sum(records[picks]) + 4 * mean) / (len(records[picks]) + 4))
    common = [picks for picks, _ in Counter(policy_picks).most_common()]
    pool, shots = np.setdiff1d(range(len(splits.pool)), splits.pool.removed), len(policy_picks[0])
    if math.perm(len(pool), shots) <= size:
        random_sets = list(permutations(pool.tolist(), shots))
    else:
        random_sets = [tuple(generator.choice(pool, shots, replace=False).tolist()) for _ in range(size)]
    turns = (picks for turn in zip_longest(common, best_seen, random_sets) for picks in turn if picks)
    return list(dict.fromkeys(turns))[:size]
