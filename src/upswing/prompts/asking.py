"""How a run asked its model, kept so that its selector can ask in the same way once the run is opened again."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.base.settings import from_json
from upswing.prompts.commands.reward_flags import build_model, code_options
from upswing.prompts.commands.trust import trusted_options
from upswing.prompts.data.examples import Example
from upswing.prompts.models.local import LocalModel
from upswing.prompts.options import ModelOptions
from upswing.prompts.rewards.model_reward import ModelReward
from upswing.prompts.rewards.scorers import Labels, exact
from upswing.prompts.rewards.templates import Template
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import blaming_config

ASKING = "asking"


def described(reward: ModelReward) -> dict[str, Any]:
    """What a run's config keeps besides the template. Of a model, that is only the name of a local one."""
    local = None
    if isinstance(model := reward.model, LocalModel):
        name = model.identity["local"]
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        local = {"name": name, "context": model.context, "weights": model.identity["weights"]}
    return {"labels": list(reward.labels), "max_tokens": reward.max_tokens, "local": local}


def saved_options(run: RunFolder, advice: str) -> ModelOptions:
    """Those of a run that the command started."""
    with blaming_config(run):
        if ASKING not in run.config["notes"]:
            raise RunError(f"{run.path} was started from Python, and a run holds no code. {advice}")
        saved = from_json(ModelOptions, run.config["notes"][ASKING])
    # The first release recorded a concurrency for callables too, but never called one from a thread.
    if "model" in code_options(saved) and "batch_prompts" not in run.config["notes"][ASKING]:
        return dataclasses.replace(saved, concurrency=1)
    return saved


def model_of(run: RunFolder, changes: Mapping[str, Any]) -> Any:
    """The run's model, with the user's `changes` to its options. Those must hold all that a run may not decide."""
    local, device = run.config.get(ASKING, {}).get("local"), changes.get("device", "cpu")
    if local and "model" not in changes:
        model = LocalModel(local["name"], device=device, context=local["context"])
        if model.identity["weights"] != local["weights"]:
            message = f"{local['name']} has other weights than {run.path} was scored with, so its answers may differ."
            warnings.warn(message, UpswingWarning, stacklevel=2)
        return model
    saved = saved_options(run, "To predict, give its model again: upswing.prompts.load(run_dir, model=...).")
    needed = dataclasses.replace(saved, scorer="exact", cache=None)
    try:
        return build_model(trusted_options(run.path, needed, changes, "predict"), is_asked=True)
    except ConfigError as error:
        error.add_note("In Python, give the model itself: upswing.prompts.load(run_dir, model=...).")
        raise


def reward_of(
    run: RunFolder, model: Any, template: Template | None, solved: Callable[[], Sequence[Example]]
) -> ModelReward:
    """One that asks `model` as the run's did. It has no cache, and its scorer only tells the labels."""
    if isinstance(model, ModelReward):
        return model
    if (kept := run.config.get(ASKING)) is None:
        saved = saved_options(run, "To predict, give a ModelReward like its own as model=.")
        labels = [label for example in solved() for label in example.right_answers] if saved.scorer == "labels" else []
        kept = {"labels": labels, "max_tokens": saved.max_tokens}
    scorer = Labels(kept["labels"]) if kept["labels"] else exact
    return ModelReward(model, template=template, scorer=scorer, max_tokens=kept["max_tokens"])
