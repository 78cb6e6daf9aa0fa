"""What is said of advantages and value targets: each fault's code and message, and the names of sound estimators."""

from typing import NamedTuple

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import RecurrenceFit, is_near


class Message(NamedTuple):
    """In `text`, `{name}` is "advantages" or "value targets", and the numbered fields are what was measured."""

    code: str
    text: str


# A sound estimator, run over the wrong steps.
FORWARDS = Message(
    "time-reversed",
    "The {name} add up the past: each takes in the step before it, and not the step after, so an action is "
    "credited with rewards that came before it. Run the loop from the last step to the first.",
)
REVERSED = Message(
    "time-reversed",
    "The {name} are right but in reverse order: the first step gets the last one's. They are computed from the "
    "last step to the first, so reverse the list afterwards.",
)
VALUES_SWAPPED = Message(
    "time-reversed",
    "In the {name}, the value of this step and that of the next have changed places. The TD error is "
    "reward + gamma * next_value - value.",
)
FLATTENED_BATCH = Message(
    "credit-leak",
    "The {name} run along the flattened batch, so each env takes credit from another env's step. Compute them "
    "along the time axis, before flattening.",
)
SUM_ACROSS_ENVS = Message(
    "credit-leak",
    "The running sum of the {name} goes from one env to the next, so each takes credit from another env's step. "
    "Run it along the time axis.",
)
SHIFTED = Message(
    "mispaired",
    "The {name} are sound, but each is paired with the step next to its own. Check the slices, and the order in "
    "which a step's parts are stored.",
)
SHIFTED_REWARDS = Message(
    "mispaired",
    "The {name} take each reward from the step next to the one that earned it. Store the reward that step() "
    "returns with the action that it was given.",
)
SHUFFLED = Message(
    "mispaired",
    "The {name} hold the numbers of a sound estimator, but are paired with other samples than their own, so each "
    "step learns from what another earned. Flatten and shuffle all arrays alike, with one index.",
)

# Coefficients that no sound estimator has.
NO_RETURN = "so the critic learns no return, and the advantages that rest on it are wrong."
LAMBDA_ABOVE_ONE = Message(
    "discount-mismatch",
    "The next value is discounted by {0:.4g}, but the next advantage by {1:.4g}, which is more. No lambda does "
    "that. Use gamma for the one and gamma * lambda for the other.",
)
TWO_GAMMAS = Message(
    "discount-mismatch",
    "The next value is discounted by {0:.4g} and the next advantage by {1:.4g}, which is {2:.4g} * {3:.4g}. So the "
    "TD error and the running sum have different gammas, and lambda is in effect {4:.4g}. Use gamma for the one "
    "and gamma * lambda for the other.",
)
N_STEP_DISCOUNTED_ONCE = Message(
    "discount-mismatch",
    "The return adds up {0} rewards, but the value that follows them is discounted by {1:.4g}, as if it came one "
    "step later. Multiply it by gamma ** {0}.",
)
GAMMA_ABOVE_ONE = Message("discount-mismatch", "The next value is multiplied by {0:.4g}, and a discount is at most 1.")
TARGET_GAMMA_DIFFERS = Message(
    "discount-mismatch",
    "The advantages are discounted by {0:.4g}, but the value targets by {1:.4g}, so the critic predicts "
    "another return than the one that it stands in for. Use one gamma for both.",
)
TARGET_IS_REWARD = Message(
    "value-target",
    f"The value target is the step's reward alone, while the advantages discount by {{0:.4g}}, {NO_RETURN} "
    "Train it on advantages + values.",
)
TARGET_IS_ADVANTAGE = Message("value-target", f"The value target is the advantage, {NO_RETURN} Add the values back.")
TARGET_IS_STANDARDISED = Message(
    "value-target",
    f"The value target is the value plus the standardised advantage, {NO_RETURN} Compute the targets before "
    "the advantages are standardised.",
)
TARGET_IS_OWN_VALUE = Message(
    "value-target",
    f"The value target is the critic's own earlier value, {NO_RETURN} Train it on advantages + values.",
)
TARGET_HOLDS_VALUE = Message(
    "value-target",
    f"The value target holds {{0:.3g}} times the step's own value, where a return holds none, {NO_RETURN} "
    "The target is the return, which is the advantage, before standardising, plus the value.",
)

# The ends of episodes and of rollouts.
CUT_ONE_STEP_OFF = Message(
    "misplaced-cut",
    "The {name} are cut one step {1}, at {0} episode ends: an episode's last step takes credit from what follows it, "
    "and the step {2} it gets none. Mask each step with the flag that its own step() returned. If flags are stored "
    "with the next observation, that is the flag at t + 1.",
)
LEAK_AT_TERMINATIONS = Message(
    "credit-leak",
    "At {0} terminations the {name} go on past the episode's end, so its last actions are credited with what comes "
    "after it, and failing seems to cost nothing. Multiply both the next value and the running sum by 1 - done.",
)
LEAK_AT_INTERRUPTIONS = Message(
    "credit-leak",
    "At {0} episodes that were cut short, the {name} take in the next episode. There, stop the running sum, and "
    "bootstrap from the value of the episode's own final observation.",
)
MASK_INVERTED = Message(
    "misplaced-cut",
    "The {name} are cut after every step but those that end an episode, so no action is credited with a later "
    "reward. The mask is inverted: multiply by 1 - done.",
)
TRUNCATION_AS_END = Message(
    "truncation-as-end",
    "At {0} truncations the {name} take the future for 0, though this loop bootstraps elsewhere. A time limit is no "
    "part of the task, so good states look bad for coming late. Bootstrap from the value of the final observation, "
    "and use 0 only where `terminated`.",
)
ROLLOUT_END_CUT = Message(
    "misplaced-cut",
    "At {0} ends of a rollout the episode goes on, but the {name} take the future for 0, as if it had ended. "
    "Bootstrap from the value of the next observation.",
)
FUTURE_ONLY_AT_ROLLOUT_END = Message(
    "time-reversed",
    "At the end of a rollout the {name} take in the future, and at no other step, as when each reads a next entry "
    "that is not written yet. Run the loop from the last step to the first.",
)
BOOTSTRAP_UNDISCOUNTED = Message(
    "discount-mismatch",
    "At {0} ends of a rollout, the value that stands in for the future is not discounted, though every other step's "
    "is. Multiply it by gamma.",
)

WHOLE_RETURN = "each episode's whole return"


def name_estimator(fit: RecurrenceFit) -> str:
    gamma = fit.gamma
    if not np.isfinite(gamma[0]):
        return "lambda-returns with no baseline"
    if not gamma[0]:
        return "each step's own reward" + (" less a baseline" if fit.c[0] else "")
    if not fit.c[0]:
        return f"discounted returns, gamma {_shown(gamma)}"
    if not fit.d[0]:
        return f"one-step TD errors, gamma {_shown(gamma)}"
    if is_near(gamma, fit.d):
        return f"discounted returns less a baseline, gamma {_shown(fit.d)}"
    return f"GAE, gamma {_shown(gamma)}, lambda {_shown(fit.d / gamma)}"


def name_target(fit: RecurrenceFit) -> str:
    if not fit.d[0]:
        return "one-step returns as value targets"
    return "returns as value targets" if is_near(fit.gamma, fit.d) else "lambda-returns as value targets"


def _shown(estimate: Numbers) -> str:
    """With as few digits as its error allows."""
    for digits in (2, 3):
        rounded = round(estimate[0], digits)
        if is_near(estimate, rounded):
            return f"{rounded:.4g}"
    return f"{estimate[0]:.4g}"
