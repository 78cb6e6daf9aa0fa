"""The search for the best fixed set of examples, by successive halving on the training questions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations, zip_longest

import numpy as np

from upswing.prompts.calls import CallLog
from upswing.prompts.methods import fixed_picks
from upswing.prompts.splits import Splits

Picks = tuple[int, ...]
# A set is not dropped on fewer questions than this, if the calls allow it.
FIRST_QUESTIONS = 4


def best_fixed_set(
    splits: Splits, calls: CallLog, favourites: Sequence[Picks], watch: Callable[[int], None], *, budget: int, seed: int
) -> Picks:
    """The winner of a race of `budget` calls at most, in which all sets answer the same questions.

    `favourites` are the learnt policy's picks for the training questions.
    """
    generator, shots = np.random.default_rng(seed), len(favourites[0])
    size = 1
    while (size + 1) * FIRST_QUESTIONS * math.ceil(math.log2(size + 1)) <= budget:
        size += 1
    racing = _entrants(splits, calls, favourites, size, generator)
    order = generator.permutation(splits.sizes["train"]).tolist()
    totals, left = dict.fromkeys(racing, 0.0), budget
    while len(racing) > 1 and order:
        each = left // math.ceil(math.log2(len(racing))) // len(racing)
        numbers, order = order[:each], order[each:]
        offered = splits.offered(numbers)
        heat = [call for picks in racing for call in zip(numbers, fixed_picks(picks, offered, shots), strict=True)]
        rewards = calls.rewards(heat, partial(_after, watch, budget - left)).reshape(len(racing), -1)
        for picks, total in zip(racing, rewards[:, ~np.isnan(rewards).any(0)].sum(1), strict=True):
            totals[picks] += total
        left -= len(heat)
        racing = sorted(racing, key=totals.__getitem__, reverse=True)[: math.ceil(len(racing) / 2)]
    return racing[0]


def _after(watch: Callable[[int], None], before: int, done: int) -> None:
    watch(before + done)


def _entrants(
    splits: Splits, calls: CallLog, favourites: Sequence[Picks], size: int, generator: np.random.Generator
) -> list[Picks]:
    """Up to `size` sets: in turn a common pick of the policy, one with a good record, and a random one."""
    records = defaultdict(list)
    for (_, picks), reward in calls.known.items():
        if not math.isnan(reward):
            records[picks].append(reward)
    mean = np.mean([reward for rewards in records.values() for reward in rewards] or [0.0])
    # Each record counts as if it had a few more average rewards, so that one lucky call does not lead.
    proven = sorted(records, key=lambda picks: -(sum(records[picks]) + 4 * mean) / (len(records[picks]) + 4))
    common = [picks for picks, _ in Counter(favourites).most_common()]
    pool, shots = len(splits.pool), len(favourites[0])
    if math.perm(pool, shots) <= size:
        unproven = list(permutations(range(pool), shots))
    else:
        unproven = [tuple(generator.choice(pool, shots, replace=False).tolist()) for _ in range(size)]
    turns = (picks for turn in zip_longest(common, proven, unproven) for picks in turn if picks)
    return list(dict.fromkeys(turns))[:size]
