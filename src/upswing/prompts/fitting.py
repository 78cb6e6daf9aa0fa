"""A run from end to end: check, embed, learn, compare, save."""

import dataclasses
import secrets
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.base.progress import notice
from upswing.base.settings import checked
from upswing.prompts import checks, saving
from upswing.prompts.budget import Budget, run_budget
from upswing.prompts.calls import CallLog
from upswing.prompts.choosing import choose_on_train
from upswing.prompts.comparison import compare, compared_methods, watching, with_fixed_set
from upswing.prompts.encoders import Encoder, as_encoder, embed
from upswing.prompts.examples import Example, example_list
from upswing.prompts.extending import extend
from upswing.prompts.mending import require_same_rewards
from upswing.prompts.methods import Methods, picks_for
from upswing.prompts.options import DEFAULT_ENCODER, Learning
from upswing.prompts.planning import Plan, plan_of, sample_trials, tokens_a_call
from upswing.prompts.pool import Pool
from upswing.prompts.report import Choice
from upswing.prompts.reward import ModelReward, Reward
from upswing.prompts.selector import Selector
from upswing.prompts.settings import Settings
from upswing.prompts.spending import Meter, Prices
from upswing.prompts.splits import Splits
from upswing.prompts.training import SelectionTraining
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.loop import Loop, Phase
from upswing.runs.tensorboard import require_tensorboard

WAVE = 64  # The fewest calls in a round, so that workers have enough to do.
MODEL_PATIENCE, OTHER_PATIENCE = 200, 1000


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
    input_price: float | None = None,
    output_price: float | None = None,
    max_cost: float | None = None,
    tensorboard: bool = False,
) -> Selector:
    """Learn which `shots` examples of `pool` to show for a question, from the rewards of `train`'s questions.

    `reward(question, examples)` is called once for each distinct pair, and `max_calls` times at most in all.
    With `dev` or `test`, the learnt selector is compared with simpler ones, and with no examples if
    `zero_shot`. The best on `dev` is returned, or else the best on `train` under cross-validation.
    `encoder` is a Hugging Face model's name, run on `device`, or
    a callable from a list of texts to their vectors [N, D]. With `run_dir`, the run is saved as it goes, with
    the JSON `notes`. Prices are of a million tokens.
    """
    if run_dir is not None:
        require_unused(run_dir)
    if checked("tensorboard", tensorboard, bool):
        if run_dir is None:
            raise ConfigError("tensorboard needs a run_dir to write into.")
        require_tensorboard()
    name, encoder = encoder if isinstance(encoder, str) else None, as_encoder(encoder, device)
    prices, alerts = Prices(input_price, output_price, max_cost), Alerts()
    settings = _settings(reward, shots, seed, learning, name, zero_shot, max_calls, prices)
    examples, questions, sizes, settings, planned = _checked_plan(pool, train, dev, test, reward, settings, alerts)
    settings = settings.scheduled(0, run_budget(settings, sizes).train)
    if progress:
        calls = f"{planned.calls:,} calls at most" if max_cost is None else f"a cost of {max_cost:g} at most"
        notice(
            f"Choosing {settings.shots} of {len(examples):,} examples, from {sizes['train']:,} training questions, "
            f"with seed {settings.seed} and {calls}."
        )
        if planned.left_out and max_cost is None:
            notice(f"To keep to the cap, {planned.left_out:,} held-out questions are not compared.")

    vectors = embed(encoder, examples.texts() + [question.text for question in questions])
    splits = Splits(examples, vectors[: len(examples)].clone(), questions, vectors[len(examples) :], sizes)
    code = reward.fingerprint() if isinstance(reward, ModelReward) else None
    run = None if run_dir is None else saving.create_run(run_dir, settings, splits, notes or {}, code)
    try:
        if run and tensorboard:
            run.update_config({"tensorboard": True})
        return _finish(splits, reward, settings, encoder, run, alerts, progress)
    finally:
        if run:
            run.release()


def plan(
    pool: Iterable[Example],
    train: Iterable[Example],
    reward: Reward,
    *,
    shots: int = 1,
    dev: Iterable[Example] | None = None,
    test: Iterable[Example] | None = None,
    learning: Learning | None = None,
    zero_shot: bool = False,
    max_calls: int | None = None,
    input_price: float | None = None,
    output_price: float | None = None,
    max_cost: float | None = None,
) -> Plan:
    """Check what `fit` checks, and say what it would send and spend. It makes no call and writes nothing."""
    prices = Prices(input_price, output_price, max_cost)
    settings = _settings(reward, shots, 0, learning, None, zero_shot, max_calls, prices)
    return _checked_plan(pool, train, dev, test, reward, settings, Alerts())[-1]


def resume(
    run_dir: str | PathLike[str],
    reward: Reward,
    *,
    encoder: str | Encoder | None = None,
    device: str = "cpu",
    progress: bool = True,
    train_calls: int | None = None,
    max_calls: int | None = None,
    max_cost: float | None = None,
    patience: int | None = None,
) -> Selector:
    """Finish an interrupted run, with the result that it would have had and no call made again.

    A run holds no code, so `reward` is given again, and so is `encoder` if it was a callable. With a higher
    `train_calls`, `max_calls`, `max_cost` or `patience`, which count from its start, a finished run learns on too.
    """
    run = RunFolder.open(run_dir, saving.KIND)
    limits = {"train_calls": train_calls, "max_calls": max_calls, "max_cost": max_cost, "patience": patience}
    if all(limit is None for limit in limits.values()) and saving.is_finished(run):
        return saving.load(run_dir, encoder=encoder, device=device)
    checked("reward", reward, Reward)
    encoder = saving.run_encoder(run, saving.settings_of(run), encoder, device)
    run.claim()
    try:
        require_same_rewards(run, reward)
        extend(run, limits)
        if saving.is_finished(run):
            return saving.load(run_dir, encoder=encoder)
        return _finish(saving.load_splits(run), reward, saving.settings_of(run), encoder, run, Alerts(), progress)
    finally:
        run.release()


def _settings(
    reward: Reward,
    shots: int,
    seed: int | None,
    learning: Learning | None,
    encoder: str | None,
    zero_shot: bool,
    max_calls: int | None,
    prices: Prices,
) -> Settings:
    """With all that the user left open filled in, so that a resumed run finds it recorded."""
    checked("reward", reward, Reward)
    asks = reward if isinstance(reward, ModelReward) else None
    prices.require_tokens(asks is not None)
    given: Learning = checked("learning", learning, Learning | None) or Learning()
    # REINFORCE learns only from a round's own calls, so it needs them spread over all rounds.
    wave = max(WAVE, asks.at_once if asks else 1) if given.algo == "awr" else 1
    patience = given.patience or (MODEL_PATIENCE if asks else OTHER_PATIENCE)
    filled = dataclasses.replace(given, round_calls=given.round_calls or wave, patience=patience)
    seed = secrets.randbelow(2**31) if seed is None else seed
    return Settings(shots, seed, zero_shot, max_calls, encoder, filled, asks.template if asks else None, prices)


def _checked_plan(
    pool: Iterable[Example],
    train: Iterable[Example],
    dev: Iterable[Example] | None,
    test: Iterable[Example] | None,
    reward: Reward,
    settings: Settings,
    alerts: Alerts,
) -> tuple[Pool, list[Example], dict[str, int], Settings, Plan]:
    """The pool, all questions in order, the sizes of the splits, the settings for those, and the plan."""
    examples = Pool(example_list("pool", pool))
    splits = {
        "train": example_list("train", train),
        "dev": [] if dev is None else example_list("dev", dev),
        "test": [] if test is None else example_list("test", test),
    }
    questions = [question for split in splits.values() for question in split]
    sizes = {name: len(split) for name, split in splits.items()}
    for question in questions:
        examples.require_enough(question.text, question.candidates, settings.shots)
    if isinstance(reward, ModelReward):
        checks.check_braces(alerts, reward.template, examples.examples + questions)
        reward.check(examples, questions, settings.shots)
    settings = dataclasses.replace(settings, chooses_on_train=len(checks.also_trained(splits, "dev")) == sizes["dev"])
    trials = sample_trials(examples, questions, settings.shots)
    budget = run_budget(settings, sizes, Meter(settings.prices, tokens_a_call(reward, trials)).affordable())
    checks.check_overlap(alerts, splits)
    planned = plan_of(settings.prices, budget, sizes["dev"] + sizes["test"], reward, trials)
    return examples, questions, sizes, settings, planned


def _finish(
    splits: Splits,
    reward: Reward,
    settings: Settings,
    encoder: Encoder,
    run: RunFolder | None,
    alerts: Alerts,
    progress: bool,
) -> Selector:
    expected = tokens_a_call(reward, sample_trials(splits.pool, splits.questions, settings.shots))
    meter = Meter(settings.prices, expected, run.path / saving.TOKENS if run else None)
    journal = run.path / saving.REWARDS if run else None
    calls = CallLog(splits, reward, alerts, meter, max_calls=settings.max_calls, journal=journal)

    def budget() -> Budget:
        """Under a cap on cost it follows what the calls so far have cost."""
        affordable = meter.affordable()
        cap = None if affordable is None else max(len(calls.paid) - settings.spent_calls, 0) + affordable
        try:
            return run_budget(settings, splits.sizes, cap, learnt=len(calls.known))
        except ConfigError:
            if cap is None:
                raise
            raise meter.shortfall() from None

    training = SelectionTraining(splits, calls, settings, lambda: budget().train, alerts)
    _learn(training, run, progress)
    checks.check_rewards(alerts, calls, stopped=training.is_futile())
    methods, report, seed = Methods(training.policy, (), settings.seed), None, settings.seed
    if calls.varied():
        checks.check_collapse(alerts, splits, picks_for(splits, methods, "learnt", splits.numbers("train")))
    left = budget().after_futile_learning() if training.is_futile() else budget()
    if progress and not training.is_futile() and (meter.is_capped or settings.extensions):
        _tell_cuts(left, settings.learning.train_calls, splits.sizes["dev"] + splits.sizes["test"])
    train_calls = dict.fromkeys(compared_methods(settings.zero_shot), 0)
    train_calls["learnt"] = len(calls.known)
    if left.dev or left.test:
        methods = with_fixed_set(splits, calls, training.policy, left.fixed, seed=seed, progress=progress)
        train_calls["fixed"] = len(calls.known) - train_calls["learnt"]
    choice = None
    if settings.chooses_on_train:
        choice = _choose(splits, calls, training, methods, settings, left, progress)
    method = choice.method if choice else "learnt"
    if left.dev or left.test:
        report = compare(splits, calls, methods, left, train_calls, seed=seed, progress=progress, choice=choice)
        report, method = dataclasses.replace(report, usage=meter.usage), report.chosen
    elif choice and progress:
        notice(str(choice))
    if run:
        saving.save_selector(run, settings, methods, method, report, alerts.findings, meter.usage)
        return saving.load(run.path, encoder=encoder)
    return Selector(
        splits.pool,
        methods,
        encoder,
        template=settings.template,
        report=report,
        method=method,
        findings=alerts.findings,
        usage=meter.usage,
    )


def _choose(
    splits: Splits,
    calls: CallLog,
    training: SelectionTraining,
    methods: Methods,
    settings: Settings,
    budget: Budget,
    progress: bool,
) -> Choice:
    names, evidence = compared_methods(settings.zero_shot), calls.evidence()
    if training.is_futile():  # All examples did alike, so only doing without them may differ.
        names = [name for name in names if name in ("zero-shot", "nearest")]
    elif not methods.fixed:
        names = [name for name in names if name not in ("random", "fixed")]

    def learnt_without(numbers: Sequence[int]) -> Methods:
        return Methods(training.policy_without(numbers, evidence), (), settings.seed)

    with watching("choose", budget.choice_calls, progress) as watch:
        count, seed = budget.choice, settings.seed
        return choose_on_train(splits, calls, methods, names, learnt_without, watch, count=count, seed=seed)


def _tell_cuts(budget: Budget, train_calls: int, held_out: int) -> None:
    """For a cap whose effect was not known at the start."""
    if (compared := budget.dev + budget.test) < held_out or budget.train < train_calls:
        notice(
            f"The cap allows {budget.train:,} of the {train_calls:,} calls for learning, and {compared:,} of the "
            f"{held_out:,} held-out questions. For more, resume with a higher cap."
        )


def _learn(training: SelectionTraining, run: RunFolder | None, progress: bool) -> None:
    if run and (state := run.load_to_resume()):
        with saving.reading(run):
            training.load_state(state)
    # The reward of a round is no headline: it is of draws that explore, on questions that are being learnt.
    phase = Phase(
        "learn",
        "rounds",
        training.step,
        lambda: training.updates,
        training.total,
        headlines=("calls", "tokens", "cost"),
        seconds=lambda: training.seconds,
    )
    Loop(training, run, progress=progress, keep=2).run(phase)
    if run:
        run.claim()  # The loop has let go, and the comparison is still to be written.
