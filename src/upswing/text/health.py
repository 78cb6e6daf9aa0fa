"""The three ways in which training on generated text fails without an error."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from upswing.base.guards import Alerts

SATURATED_BELOW = 0.02
COLLAPSED_BELOW = 0.5  # Of the pretrained generator's diversity.
DIVERSITY = {"entropy": "entropy per token", "distinct": "share of distinct samples"}


def check_scores(alerts: Alerts, round: int, given: Mapping[str, Sequence[Tensor]], example: str) -> None:
    """`given` is a `Judge`'s: each source's scores of the round's samples, and then of their completions."""
    for source, batches in given.items():
        scores = torch.cat(list(batches))
        if source == "discriminator_score" and (mean := float(scores.mean())) < SATURATED_BELOW:
            alerts.warn(
                "saturated-discriminator",
                f"In round {round:,} the discriminator gives generated text a mean score of {mean:.2g}. It "
                "rejects nearly everything, so the generator hardly learns what is better. Lower "
                "discriminator_epochs, discriminator_steps or discriminator_lr, or pretrain for longer.",
            )
        elif scores.min() == scores.max():
            alerts.warn(
                "constant-reward",
                f"In round {round:,} the {source.replace('_', ' ')} is {float(scores[0]):.4g} for all "
                f"{len(scores):,} texts, such as {example!r}, so it carries no information. Unless the "
                "generator has nothing left to learn, give partial credit or raise round_size.",
            )


def check_diversity(
    alerts: Alerts, when: str, now: Mapping[str, float], first: Mapping[str, float], advice: str
) -> None:
    """Compare an update's metrics with the first one's, whose samples are the pretrained model's."""
    for metric, name in DIVERSITY.items():
        if now[metric] < COLLAPSED_BELOW * first[metric]:
            alerts.warn(
                "collapse",
                f"By {when} the {name} has fallen from {first[metric]:.3g} to {now[metric]:.3g}: "
                f"the model is collapsing onto a few texts. {advice}",
            )
