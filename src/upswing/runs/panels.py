"""Which metrics each kind of run draws."""

from collections.abc import Iterable
from typing import NamedTuple

MOST_PANELS = 18
NEVER_DRAWN = "updates", "seconds", "lr"
EACH_POLICYS = {"return", "entropy"}  # Where a run has several policies, its other metrics are drawn only as means.


class Layout(NamedTuple):
    """`x` names the metric along the bottom. Without one, that is the line's number.

    `others` are the run's own metrics that get no panel, each a name or the start of names, such as `info/`. Where
    they are given, whatever else was logged is the user's, and is drawn.
    """

    x: str | None
    x_label: str
    panels: tuple[str, ...]
    others: tuple[str, ...] | None = None

    def panels_for(self, logged: Iterable[str]) -> list[str]:
        if self.others is None:
            return list(self.panels)
        known, groups = {*self.panels, *self.others, *NEVER_DRAWN, self.x}, tuple(o for o in self.others if "/" in o)
        names = list(logged)
        policies = [name.removesuffix("lr") for name in names if name.endswith("/lr")]
        known |= {f"{policy}{name}" for policy in policies for name in known - EACH_POLICYS}
        added = [name for name in names if name not in known and not name.startswith(groups)]
        return [*self.panels, *added[:MOST_PANELS]]


AGENT = Layout(
    "steps",
    "env steps",
    ("rating", "return", "eval_return", "info/failure", "episode_length", "entropy", "kl", "explained_variance",
     "grad_norm", "policy_lag"),
    ("episodes", "steps_per_second", "policy_loss", "value_loss", "loss", "clip_fraction", "effective_samples",
     "entropy_weight", "epochs", "action_std", "league_size", "policy_lag_max", "worker_seconds", "worker_restarts",
     "magnet_kl", "info/", "return/"),
)  # fmt: skip

TEXT = Layout(
    None,
    "epochs, then rounds",
    ("train_nll", "held_out_nll", "reward", "discriminator_score", "accuracy", "entropy", "kl", "distinct"),
    ("step", "policy_loss", "discriminator_loss", "grad_norm", "length"),
)

TUNE = Layout(
    "updates",
    "steps",
    ("reward", "kl", "length", "entropy", "distinct", "grad_norm", "accuracy"),
    ("truncated", "learnt_from", "policy_loss", "clip_fraction", "discriminator_loss"),
)

PROMPTS = Layout(
    "round",
    "rounds",
    ("reward", "calls", "cost", "policy_loss", "value_loss", "entropy", "grad_norm", "effective_samples"),
)

SWEEP = Layout(None, "trials, as they ended", ("score",))

LAYOUTS = {"agent": AGENT, "text": TEXT, "tune": TUNE, "prompts": PROMPTS, "sweep": SWEEP}
