"""A prompt run on disk. It is all data: opening it executes no code and imports nothing that it names.

config.json             `Settings`, a fingerprint of the model and the scorer, and how the model is asked
checkpoints/pool-*      the examples and their embeddings
checkpoints/questions-* the splits and their embeddings
checkpoints/last-*      training after a round
checkpoints/selector-*  the finished policy, the fixed set and the report
checkpoints/edits-*     the examples that were added to the pool or removed from it afterwards
rewards.jsonl           a line for each call, of which the last holds: question's number, picks, reward, then any
                        grade, and the instruction's place unless that is 0
tokens.jsonl            one line for each request: its input and output tokens, and whether they are estimates
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.base.findings import Finding
from upswing.base.settings import from_json
from upswing.prompts import asking
from upswing.prompts.data.examples import Example
from upswing.prompts.data.pool import Pool, Splits
from upswing.prompts.evaluation.methods import Method, Methods
from upswing.prompts.evaluation.report import Report
from upswing.prompts.learning.policy import untrained_policy
from upswing.prompts.models.encoders import Encoder, as_encoder
from upswing.prompts.rewards.costs import Usage
from upswing.prompts.rewards.model_reward import ModelReward
from upswing.prompts.selector import Selector
from upswing.prompts.settings import Settings
from upswing.runs import lifecycle
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import RunDir, blaming_config
from upswing.runs.storage import DamagedError

KIND, REWARDS, TOKENS = "prompts", "rewards.jsonl", "tokens.jsonl"
CODE = "reward_code"


def settings_of(run: RunFolder) -> Settings:
    with blaming_config(run):
        return Settings.from_json(run.config["settings"])


def create_run(
    run_dir: RunDir | None, settings: Settings, splits: Splits, config: Mapping[str, Any]
) -> AbstractContextManager[RunFolder | None]:
    """A new run with its data, whose config has the `settings` and the rest of `config`."""
    if run_dir is None:
        return nullcontext()
    data = {
        "pool": _examples_tree(splits.pool.examples, splits.pool_vectors) | {"removed": splits.pool.removed},
        "questions": _examples_tree(splits.questions, splits.question_vectors) | {"sizes": splits.sizes},
    }
    return lifecycle.create(run_dir, KIND, {"settings": dataclasses.asdict(settings), **config}, data)


def load_splits(run: RunFolder) -> Splits:
    pool, rest = run.load("pool"), run.load("questions")
    return Splits(_pool(pool), pool["vectors"], _examples(rest), rest["vectors"], rest["sizes"])


def save_selector(
    run: RunFolder,
    settings: Settings,
    methods: Methods,
    method: Method,
    instruction: int,
    report: Report | None,
    findings: Sequence[Finding],
    usage: Usage,
) -> None:
    tree = {
        "policy": methods.policy.state_dict(),
        "fixed": methods.fixed,
        "method": method,
        "instruction": instruction,
        "report": dataclasses.asdict(report) if report else None,
        "findings": list(map(dataclasses.asdict, findings)),
        "usage": dataclasses.asdict(usage),
        "extensions": settings.extensions,
    }
    run.save(tree, "selector")


def newest_selector(run: RunFolder) -> dict[str, Any] | None:
    """None if there is none that is whole. Resuming makes it again from `last` and the journal, at no cost."""
    try:
        return run.load("selector") if run.checkpoints("selector") else None
    except DamagedError as error:
        if not run.checkpoints():
            raise
        cause = str(error).partition(" No earlier checkpoint")[0]
        warnings.warn(f"{cause} Resuming the run makes it again, with no new call.", UpswingWarning, stacklevel=2)
        return None


def is_finished(run: RunFolder) -> bool:
    tree = newest_selector(run)
    return tree is not None and tree.get("extensions", 0) == settings_of(run).extensions


def load(
    run_dir: RunDir,
    *,
    encoder: str | Encoder | None = None,
    device: str = "cpu",
    checkpoint: str | None = None,
    model: Any = None,
) -> Selector:
    """The selector that a run saved. `encoder` is needed only if the run's was a callable.

    `checkpoint` names another, such as `selector-000001`, or the policy after a round, such as `last-000005`.
    `model` is for `predict`, and is needed only if the run's was code, or an endpoint that the run may not choose.
    """
    run = RunFolder.open(run_dir, KIND)
    settings, pool = settings_of(run), run.load("pool")
    encoder = run_encoder(run, settings, encoder, device)
    if checkpoint:
        run.require_among(["selector", "last"], checkpoint)
    tree = run.load(checkpoint) if checkpoint else newest_selector(run)
    if tree is None:
        tree = run.load()
        message = f"{run.path} stopped early, so this is its policy after round {tree['round']}. Resume it."
        warnings.warn(message, UpswingWarning, stacklevel=2)
    elif not checkpoint and tree.get("extensions", 0) < settings.extensions:
        message = f"{run.path} has not used up its further calls, so this is its selector from before. Resume it."
        warnings.warn(message, UpswingWarning, stacklevel=2)
    with blaming_config(run):
        policy = untrained_policy(settings, pool["vectors"], tree["policy"].get("vocabulary"), torch.Generator())
        policy.load_state_dict(tree["policy"])
    edits = _Edits(run, len(pool["vectors"]))
    instruction = tree.get("instruction", tree.get("ledger", {}).get("instructions", [0])[0])
    template = settings.template and settings.template.with_instruction(instruction)

    def reward() -> ModelReward:
        asked = asking.model_of(run, {"device": device}) if model is None else model
        return asking.reward_of(run, asked, template, lambda: solved_examples(run))

    selector = Selector(
        _pool(pool),
        Methods(policy, tree.get("fixed", ()), settings.seed),
        encoder,
        template=template,
        reward=reward,
        report=Report.from_json(tree["report"]) if tree.get("report") else None,
        findings=[Finding(**finding) for finding in tree["findings"]],
        method=tree.get("method"),
        usage=Usage(**tree.get("usage", {})),
        save_pool=edits.save,
    )
    edits.apply(selector)
    return selector


def run_encoder(run: RunFolder, settings: Settings, encoder: str | Encoder | None, device: str) -> Encoder:
    encoder = settings.encoder if encoder is None else encoder
    if encoder is None:
        raise ConfigError(
            f"{run.path} was trained with a callable as its encoder, and a run holds no code. "
            "In Python, pass the same one as encoder=."
        )
    return as_encoder(encoder, device, own_pooling=settings.own_pooling)


class _Edits:
    """The changes to a run's pool, which had `size` examples when it was trained."""

    def __init__(self, run: RunFolder, size: int) -> None:
        self._path, self._size, self._seen = run.path.resolve(), size, run.checkpoints("edits")[:1]
        self._saved = run.load("edits") if self._seen else None

    def apply(self, selector: Selector) -> None:
        if self._saved:
            if added := _examples(self._saved):
                selector.add_embedded(added, self._saved["vectors"])
            with warnings.catch_warnings(action="ignore", category=UpswingWarning):  # It was said when they were made.
                selector.remove(selector.pool.keys() & self._saved["removed"])

    def save(self, pool: Pool, vectors: Tensor) -> None:
        with RunFolder.open(self._path, KIND) as run:
            if [path.name for path in run.checkpoints("edits")[:1]] != [path.name for path in self._seen]:
                raise RunError(f"The pool of {run.path} has changed since this selector was loaded. Load it again.")
            tree = _examples_tree(pool.examples[self._size :], vectors[self._size :]) | {"removed": pool.removed}
            self._seen = [run.save(tree, "edits")]


def solved_examples(run: RunFolder) -> list[Example]:
    splits = load_splits(run)
    return splits.pool.examples + splits.examples("train")


def _pool(tree: Mapping[str, Any]) -> Pool:
    return Pool(_examples(tree), tree.get("removed", ()))


def _examples_tree(examples: Sequence[Example], vectors: Tensor) -> dict[str, Any]:
    blank = vars(Example("", "")) | {"input": None, "output": None}
    records = [{name: value for name, value in vars(example).items() if value != blank[name]} for example in examples]
    return {"examples": records, "vectors": vectors}


def _examples(tree: Mapping[str, Any]) -> list[Example]:
    return [from_json(Example, record) for record in tree["examples"]]
