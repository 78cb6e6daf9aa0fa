"""The choice among several instructions, by successive rejects while the examples are being learnt.

Every episode is asked under all the instructions that are left, and the policy learns from their mean reward. So they
are compared on the same questions, with the examples that the policy has come to pick.
"""

import math
from collections import defaultdict

import numpy as np

from upswing.prompts.evaluation.comparison import SURE_ERRORS, SURE_QUESTIONS, is_ahead
from upswing.prompts.rewards.calls import CallLog

RACE_SHARE = 0.7  # Of learning. Within it, the worst instruction goes at even intervals.


def survivors(calls: CallLog, given: int, progress: float) -> list[int]:
    """Those to go on with, of so many `given`, at this share of learning. Any that is surely behind goes at once."""
    table = _rewards_by_question(calls)
    if not table.size:
        return calls.instructions[:1] if progress >= RACE_SHARE else calls.instructions
    order = np.argsort(-table.mean(1), kind="stable")
    most = max(given - math.floor(progress / RACE_SHARE * (given - 1)), 1)
    is_sure = table.shape[1] >= SURE_QUESTIONS
    kept = [row for row in order[:most] if not (is_sure and is_ahead(table[order[0]] - table[row], SURE_ERRORS))]
    return [calls.instructions[row] for row in sorted(kept)]


def _rewards_by_question(calls: CallLog) -> np.ndarray:
    """`[instructions, questions]`. Where only some got a whole answer, the others count as the lowest of all."""
    answered = [call for call, reward in calls.known.items() if not math.isnan(reward)]
    rewards = np.array([calls.by_instruction(call) for call in answered])
    rewards = np.nan_to_num(rewards, nan=np.nanmin(rewards, initial=np.inf))
    by_question = defaultdict(list)
    for (number, _), row in zip(answered, rewards, strict=True):
        by_question[number].append(row)
    return np.array([np.mean(rows, axis=0) for rows in by_question.values()]).T
