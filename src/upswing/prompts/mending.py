"""A run learns from the rewards that it paid for, so it goes on only with a reward that would give them again."""

from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.prompts import saving
from upswing.prompts.calls import CallLog
from upswing.prompts.reward import ModelReward, Reward
from upswing.prompts.saving import CODE
from upswing.prompts.spending import Meter
from upswing.runs.folder import CONFIG, RunFolder

ASKED_AGAIN = 8  # The most calls that are spent on telling whether mended code gives other rewards.


def require_same_rewards(run: RunFolder, reward: Reward) -> None:
    """Code may be mended of a crash. If it was, the cached answers are scored again, and a few others are asked for."""
    if not isinstance(reward, ModelReward):
        return
    settings, anew = saving.settings_of(run), "Start a new run: with the same cache, no answer is paid for twice."
    if settings.template not in (None, reward.template):
        raise ConfigError(f"{run.path} got its rewards with {settings.template}. Give that template. {anew}")
    if run.config.get(CODE, code := reward.fingerprint()) == code:
        return
    meter = Meter(settings.prices, journal=run.path / saving.TOKENS)
    calls = CallLog(saving.load_splits(run), reward, Alerts(), meter, journal=run.path / saving.REWARDS)
    if changed := calls.changed(ASKED_AGAIN):
        raise ConfigError(
            f"The code of the model or the scorer has changed, and gives other rewards than {run.path} has learnt "
            f"from: {calls.describe(changed[0])}. {anew} If they differ only by chance, delete {CODE} from {CONFIG}."
        )
    run.update_config({CODE: code})
