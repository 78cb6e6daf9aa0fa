"""A run from end to end: check, embed, learn, compare, save."""

import dataclasses
import secrets
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.base.progress import Progress, notice
from upswing.config.fields import checked
from upswing.config.prompts import DEFAULT_ENCODER, Learning
from upswing.prompts import checks, saving
from upswing.prompts.budget import Budget, share_out
from upswing.prompts.comparison import compare, compared_methods, picks_for
from upswing.prompts.encoders import Encoder, as_encoder, embed
from upswing.prompts.examples import Example, example_list
from upswing.prompts.learner import Learner
from upswing.prompts.ledger import Ledger
from upswing.prompts.methods import Methods
from upswing.prompts.pool import Pool
from upswing.prompts.reward import ModelReward, Reward
from upswing.prompts.saving import Settings
from upswing.prompts.selector import Selector
from upswing.prompts.task import Task
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.plots import draw_run


def fit(
    pool: Iterable[Example],
    train: Iterable[Example],
    reward: Reward,
    *,
    shots: int = 1,
    dev: Iterable[Example] | None = None,
    test: Iterable[Example] | None = None,
    seed: int | None = None,
    learning: Learning | None = None,
    encoder: str | Encoder = DEFAULT_ENCODER,
    zero_shot: bool = False,
    max_calls: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    device: str = "cpu",
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> Selector:
    """Learn which `shots` examples of `pool` to show for a question, from the rewards of `train`'s questions.

    `reward(question, examples)` is called once for each distinct pair, and `max_calls` times at most in all.
    With `dev` or `test`, the learnt selector is compared with simpler ones, and with no examples if
    `zero_shot`; the best on `dev` is returned. `encoder` is a Hugging Face model's name, run on `device`, or
    a callable from a list of texts to their vectors [N, D]. With `run_dir`, the run is saved as it goes, with
    the JSON `notes`.
    """
    settings = Settings(
        shots=shots,
        seed=secrets.randbelow(2**31) if seed is None else seed,
        zero_shot=zero_shot,
        max_calls=max_calls,
        encoder=encoder if isinstance(encoder, str) else None,
        learning=Learning() if learning is None else learning,
        template=reward.template if isinstance(reward, ModelReward) else None,
    )
    checked("reward", reward, Reward)
    if run_dir is not None:
        require_unused(run_dir)
    examples, encoder = Pool(example_list("pool", pool)), as_encoder(encoder, device)
    splits = {
        "train": example_list("train", train),
        "dev": [] if dev is None else example_list("dev", dev),
        "test": [] if test is None else example_list("test", test),
    }
    questions = [question for split in splits.values() for question in split]
    sizes = {name: len(split) for name, split in splits.items()}
    for question in questions:
        examples.require_enough(question.input, question.candidates, settings.shots)
    if isinstance(reward, ModelReward):
        reward.check(examples, questions, settings.shots)
    budget, alerts = _budget(settings, sizes), Alerts()
    checks.check_overlap(alerts, splits)
    if progress:
        notice(_plan(settings, budget, sizes, len(examples)))

    vectors = embed(encoder, examples.texts() + [question.input for question in questions])
    task = Task(examples, vectors[: len(examples)].clone(), questions, vectors[len(examples) :], sizes)
    run = None if run_dir is None else saving.create_run(run_dir, settings, task, {"notes": dict(notes or {})})
    try:
        return _finish(task, reward, settings, encoder, run, alerts, progress)
    finally:
        if run:
            run.release()


def resume(
    run_dir: str | PathLike[str],
    reward: Reward,
    *,
    encoder: str | Encoder | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Selector:
    """Finish an interrupted run, with the result that it would have had and no call made again.

    A run holds no code, so `reward` is given again, and so is `encoder` if it was a callable.
    """
    run = RunFolder.open(run_dir, saving.KIND)
    if saving.is_finished(run):
        return saving.load(run_dir, encoder=encoder, device=device)
    checked("reward", reward, Reward)
    settings = Settings.of(run)
    encoder = saving.run_encoder(run, settings, encoder, device)
    run.claim()
    try:
        return _finish(saving.load_task(run), reward, settings, encoder, run, Alerts(), progress)
    finally:
        run.release()


def _finish(
    task: Task,
    reward: Reward,
    settings: Settings,
    encoder: Encoder,
    run: RunFolder | None,
    alerts: Alerts,
    progress: bool,
) -> Selector:
    budget, seed = _budget(settings, task.sizes), settings.seed
    journal = run.path / saving.JOURNAL if run else None
    ledger = Ledger(task, reward, alerts, max_calls=settings.max_calls, journal=journal)
    learner = Learner(task, ledger, settings.learning, shots=settings.shots, calls=budget.train, seed=seed)
    if run and run.checkpoints():
        state = run.load()
        with saving.reading(run):
            learner.load_state(state)
        alerts.findings += [Finding(**finding) for finding in state["findings"]]
    _learn(learner, ledger, settings.learning.rounds, run, alerts, progress)

    methods, report = Methods(learner.policy, (), seed), None
    if ledger.varied():
        checks.check_collapse(alerts, task, picks_for(task, methods, "learnt", task.split("train")))
    if budget.dev or budget.test:
        methods, report = compare(
            task, ledger, learner.policy, budget, zero_shot=settings.zero_shot, seed=seed, progress=progress
        )
    if run:
        saving.save_selector(run, methods, report, alerts.findings)
        draw_run(run)
    return Selector(task.pool, methods, encoder, template=settings.template, report=report, findings=alerts.findings)


def _learn(
    learner: Learner, ledger: Ledger, rounds: int, run: RunFolder | None, alerts: Alerts, progress: bool
) -> None:
    if run:
        run.rewind_metrics(learner.round)
    with Progress("learn", rounds, unit="rounds", start=learner.round, enabled=progress) as bar:
        while learner.round < rounds and not checks.check_rewards(alerts, ledger, finished=False):
            metrics = learner.step()
            checks.check_weights(alerts, metrics)
            if run:
                run.log(metrics)
                run.save(learner.state() | {"findings": list(map(dataclasses.asdict, alerts.findings))}, keep=2)
            bar.update(learner.round, {name: metrics[name] for name in ("reward", "calls")}, learner.seconds)
    checks.check_rewards(alerts, ledger, finished=True)


def _budget(settings: Settings, sizes: Mapping[str, int]) -> Budget:
    methods = len(compared_methods(settings.zero_shot))
    return share_out(
        settings.learning, dev=sizes["dev"], test=sizes["test"], methods=methods, max_calls=settings.max_calls
    )


def _plan(settings: Settings, budget: Budget, sizes: Mapping[str, int], pool: int) -> str:
    held_out, compared = sizes["dev"] + sizes["test"], budget.dev + budget.test
    calls = budget.train + budget.fixed + compared * len(compared_methods(settings.zero_shot))
    cut = f" To keep to the cap, {compared:,} of {held_out:,} held-out questions are compared."
    return (
        f"Choosing {settings.shots} of {pool:,} examples, from {sizes['train']:,} training questions, "
        f"with seed {settings.seed} and {calls:,} calls at most.{cut if compared < held_out else ''}"
    )
