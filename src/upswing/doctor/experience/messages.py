"""What is said of samples, advantages and value targets: each fault's code and message, and estimators' names."""

from typing import Any, NamedTuple

import numpy as np

from upswing.base.sites import Site
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import RecurrenceFit, is_near


class Message(NamedTuple):
    """In `text`, `{name}` is "advantages" or "value targets", and the numbered fields are what was measured."""

    code: str
    text: str


Measured = tuple[Message, Site, *tuple[Any, ...]]

# Samples that are not what they seem. `{acting}` is the line that drew them.
VOID_STEPS = {
    "reset": Message(
        "reset-step",
        "The loss learns from {0} steps that only reset an env, whose action the env ignored: Gymnasium's vector envs "
        "reset on the step after an end. Mask those steps, or make the envs with autoreset_mode=SAME_STEP.",
    ),
    **{
        flag: Message(
            "ignored-end",
            f"The loss learns from {{0}} steps that were taken after the env had said `{flag}`, with no reset, so they "
            "belong to no episode. Reset once `terminated or truncated`.",
        )
        for flag in ("terminated", "truncated")
    },
}
NEVER_EMPTIED = Message(
    "off-policy",
    "In {0} iterations the loss went through every sample since the start, so it learns mostly from what long-gone "
    "policies did. Empty the buffer after each update.",
)
STALE_COPY = Message(
    "off-policy",
    "The actions are drawn here by a stale copy of the policy: its weights stayed the same over {0} updates of the one "
    "that learns, whose outputs are off by {1:.0%} of their spread by now. Load the new weights after each update.",
)
DIFFERS = (
    "Before any step, the policy that is scored differs from the one that drew the actions on {acting}, by up to "
    "{0:.1%} of its outputs' spread. "
)
OTHER_POLICY = Message("off-policy", DIFFERS + "Both need the same input, recurrent state, mask and temperature.")
NOISY_POLICY = Message("train-mode", DIFFERS + "This layer is in training mode. Remove it, or keep it in eval() mode.")
SURVIVES = (
    "The last episode's memory leaks into the new one, and the policy acts from states that it will not have when "
    "it is evaluated. Zero the state, all its parts, for each env whose episode has ended."
)
RESET_AT_OTHER_STEPS = Message(
    "state-survives-reset",
    "When the rollout is run again here for the loss, the policy is the one that acted until an episode ends, and "
    "another from then on ({0} times): the state is reset in acting and in learning at different steps. " + SURVIVES,
)
OLD_LOG_PROBABILITIES = Message(
    "mispaired",
    "The policy is still the one that acted, yet the ratio here is not 1 for {0} samples: its log is about {1:.2g}. "
    "So the old log-probabilities are not these draws'. Compute both alike, and index both with the same rows.",
)
RATIO_NOT_ONE = Message(
    "off-policy",
    "Before any step, the ratio here is not 1, in all {0} iterations: its logarithm is about {1:.2g}. The loss scores "
    "other inputs or actions than acting did, or in another way. Look for a normaliser, a clip or a sum in only one.",
)
OTHER_CAUSES = "train-mode", "wrong-action", "missing-log", "broadcast", "softmax-axis", "wrong-scale"

# Weights that no sound estimator is near.
DISAGREEING = Message(
    "wrong-credit",
    "The {name} disagree with what each action went on to earn: their best correlation with any sound estimator of the "
    "env's rewards is {0:.2f}, where one near 1 is usual. This is the first tensor that has them. Check which rewards "
    "each sums, and that every array keeps one order. (If you learn from a reward of your own, that explains it.)",
)
NEVER_SUMMED = Message(
    "misplaced-cut",
    "The {name} hold each step's own reward and none that follows, so no action is credited with what it earns later. "
    "Sum the return from the last step to the first, and cut it only where an episode ends: multiply by 1 - done.",
)
LAST_STEP_ZERO = Message(
    "zero-advantage",
    "At {0} last steps of a rollout the {name} are 0, whatever the step earned, and the steps before it lose its "
    "reward too. The loop stops one short: give the last step its reward and, unless it ends, the next value.",
)

# A sound estimator, run over the wrong steps.
FORWARDS = Message(
    "time-reversed",
    "The {name} add up the past: each takes in the step before it, and not the step after, so an action is "
    "credited with rewards that came before it. Run the loop from the last step to the first, and if it does, reverse "
    "the list afterwards.",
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
    "The {name} run from one env to the next, so each takes credit from another env's step. Compute them along the "
    "time axis, before flattening.",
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
    "step learns from what another earned (a correlation of {0:.2f}). Shuffle all arrays with one index.",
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
TARGET_HAS_GRADIENT = Message(
    "leaky-target",
    "The value target carries gradient through the next value, so the critic also pulls later values towards earlier "
    "ones, and learns a blurred return. Detach the target.",
)
TARGET_IS_OWN_VALUE = Message(
    "value-target", f"The value target is the critic's own earlier value, {NO_RETURN} Train it on advantages + values."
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
BOOTSTRAP_STALE = Message(
    "misplaced-cut",
    "At {0} ends of a rollout the {name} bootstrap from the step's own value. Use the next observation's.",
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
