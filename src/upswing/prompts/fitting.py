"""A run from end to end: check, embed, learn, compare, save."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.base.progress import notice
from upswing.base.settings import checked, one_of
from upswing.prompts import asking, saving
from upswing.prompts.data.examples import Example, example_list
from upswing.prompts.data.pool import Pool, Splits
from upswing.prompts.evaluation.comparison import choose_on_train, compare, interruptible_progress
from upswing.prompts.evaluation.fixed_set import best_fixed_set
from upswing.prompts.evaluation.methods import Methods, compared_methods, picks_for
from upswing.prompts.evaluation.report import Choice
from upswing.prompts.learning import checks
from upswing.prompts.learning.training import SelectionTraining
from upswing.prompts.models.encoders import Encoder, as_encoder, embed
from upswing.prompts.options import DEFAULT_ENCODER, Learning
from upswing.prompts.planning import Budget, Plan, plan_of, run_budget, sample_trials, tokens_per_call
from upswing.prompts.resuming import extend, require_same_rewards, rescore_held_out
from upswing.prompts.rewards.calls import CallLog
from upswing.prompts.rewards.costs import Prices, UsageMeter
from upswing.prompts.rewards.model_reward import ModelReward, Reward
from upswing.prompts.selector import Selector
from upswing.prompts.settings import Settings
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import RunDir, check_new, reopen, restore, seed_or_drawn
from upswing.runs.loop import Loop, Phase

ROUND_CALLS = 64  # The fewest calls in a round, so that workers have enough to do.
MODEL_PATIENCE, OTHER_PATIENCE = 200, 1000


def fit(
    pool: Iterable[Example] | None,
    train: Iterable[Example],
    reward: Reward,
    *,
    shots: int = 1,
    dev: Iterable[Example] | None = None,
    test: Iterable[Example] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    learning: Learning | None = None,
    encoder: str | Encoder = DEFAULT_ENCODER,
    zero_shot: bool = False,
    max_calls: int | None = None,
    run_dir: RunDir | None = None,
    device: str = "cpu",
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
    input_price: float | None = None,
    output_price: float | None = None,
    max_cost: float | None = None,
    tensorboard: bool = False,
) -> Selector:
    """Learn which `shots` examples of `pool` to show for a question, from the rewards of `train`'s questions.

    With no `pool`, those questions are the examples too. Held-out questions leave it in any case.
    `reward(question, examples)` is called once for each distinct pair: `steps` times at most to learn, which `learning`
    calls `train_calls`, and `max_calls` times in all. With `dev` or `test`, the learnt selector is compared with
    simpler ones, and with no examples if `zero_shot`. The best on `dev` is returned, or else the best on `train` under
    cross-validation. `encoder` is a Hugging Face model's name, run on `device`, or a callable from a list of texts to
    their vectors [N, D]. With `run_dir`, the run is saved as it goes, with the JSON `notes`. Prices are of a million
    tokens.
    """
    check_new(run_dir, tensorboard=tensorboard)
    name = encoder if isinstance(encoder, str) else None
    encoder = as_encoder(encoder, device)
    prices, alerts = Prices(input_price, output_price, max_cost), Alerts()
    settings = _settings(reward, shots, seed, learning, steps, name, zero_shot, max_calls, prices)
    examples, questions, sizes, settings, planned = _checked_plan(pool, train, dev, test, reward, settings, alerts)
    settings = settings.scheduled(0, run_budget(settings, sizes).train)
    if progress:
        calls = f"{planned.calls:,} calls at most" if max_cost is None else f"a cost of {max_cost:g} at most"
        notice(
            f"Choosing {settings.shots} of {len(examples) - len(examples.removed):,} examples, from "
            f"{sizes['train']:,} training questions, with seed {settings.seed} and {calls}."
        )
        if planned.left_out and max_cost is None:
            notice(f"To save calls, {planned.left_out:,} held-out questions are not compared.")

    vectors = embed(encoder, examples.texts() + [question.text for question in questions])
    splits = Splits(examples, vectors[: len(examples)].clone(), questions, vectors[len(examples) :], sizes)
    config: dict[str, Any] = {"notes": dict(notes or {}), "tensorboard": tensorboard}
    if isinstance(reward, ModelReward):
        config |= {saving.CODE: reward.fingerprint(), asking.ASKING: asking.described(reward)}
    with saving.create_run(run_dir, settings, splits, config) as run:
        return _learn_and_compare(splits, reward, settings, encoder, run, alerts, progress)


def plan(
    pool: Iterable[Example] | None,
    train: Iterable[Example],
    reward: Reward,
    *,
    shots: int = 1,
    dev: Iterable[Example] | None = None,
    test: Iterable[Example] | None = None,
    steps: int | None = None,
    learning: Learning | None = None,
    zero_shot: bool = False,
    max_calls: int | None = None,
    input_price: float | None = None,
    output_price: float | None = None,
    max_cost: float | None = None,
) -> Plan:
    """Check what `fit` checks, and say what it would send and spend. It makes no call and writes nothing."""
    prices = Prices(input_price, output_price, max_cost)
    settings = _settings(reward, shots, 0, learning, steps, None, zero_shot, max_calls, prices)
    return _checked_plan(pool, train, dev, test, reward, settings, Alerts())[-1]


def resume(
    run_dir: RunDir,
    reward: Reward,
    *,
    encoder: str | Encoder | None = None,
    device: str = "cpu",
    progress: bool = True,
    steps: int | None = None,
    train_calls: int | None = None,
    max_calls: int | None = None,
    max_cost: float | None = None,
    patience: int | None = None,
) -> Selector:
    """Finish an interrupted run, with the result that it would have had and no call made again.

    A run holds no code, so `reward` is given again, and so is `encoder` if it was a callable. With a higher
    `steps` (also called `train_calls`), `max_calls`, `max_cost` or `patience`, which count from its start, a finished
    run learns on too.
    """
    run, train_calls = RunFolder.open(run_dir, saving.KIND), one_of(steps=steps, train_calls=train_calls)
    model = reward if isinstance(reward, ModelReward) else None
    limits = {"train_calls": train_calls, "max_calls": max_calls, "max_cost": max_cost, "patience": patience}
    if all(limit is None for limit in limits.values()) and saving.is_finished(run):
        return saving.load(run_dir, encoder=encoder, device=device, model=model)
    checked("reward", reward, Reward)
    encoder = saving.run_encoder(run, saving.settings_of(run), encoder, device)
    with reopen(run_dir, saving.KIND) as run:
        require_same_rewards(run, reward)
        extend(run, limits)
        if saving.is_finished(run):
            return saving.load(run_dir, encoder=encoder, model=model)
        alerts = Alerts()
        rescore_held_out(run, reward, alerts, progress=progress)
        splits, settings = saving.load_splits(run), saving.settings_of(run)
        return _learn_and_compare(splits, reward, settings, encoder, run, alerts, progress)


def _settings(
    reward: Reward,
    shots: int,
    seed: int | None,
    learning: Learning | None,
    steps: int | None,
    encoder: str | None,
    zero_shot: bool,
    max_calls: int | None,
    prices: Prices,
) -> Settings:
    """With all that the user left open filled in, so that a resumed run finds it recorded."""
    checked("reward", reward, Reward)
    prices.require_tokens(isinstance(reward, ModelReward))
    if isinstance(reward, ModelReward):
        template, round_calls, patience = reward.template, max(ROUND_CALLS, reward.at_once), MODEL_PATIENCE
    else:
        template, round_calls, patience = None, ROUND_CALLS, OTHER_PATIENCE
    given: Learning = checked("learning", learning, Learning | None) or Learning()
    if steps is not None:
        given = dataclasses.replace(given, train_calls=checked("steps", steps, int, at_least=1))
    if given.algo == "reinforce":
        round_calls = 1  # It learns only from a round's own calls, so it needs them spread over all rounds.
    filled = dataclasses.replace(
        given, round_calls=given.round_calls or round_calls, patience=given.patience or patience
    )
    return Settings(shots, seed_or_drawn(seed), zero_shot, max_calls, encoder, filled, template, prices)


def _checked_plan(
    pool: Iterable[Example] | None,
    train: Iterable[Example],
    dev: Iterable[Example] | None,
    test: Iterable[Example] | None,
    reward: Reward,
    settings: Settings,
    alerts: Alerts,
) -> tuple[Pool, list[Example], dict[str, int], Settings, Plan]:
    """The pool, all questions in order, the sizes of the splits, the settings for those, and the plan."""
    given = None if pool is None else example_list("pool", pool)
    splits = {
        "train": example_list("train", train),
        "dev": [] if dev is None else example_list("dev", dev),
        "test": [] if test is None else example_list("test", test),
    }
    examples = Pool.without_held_out(splits["train"] if given is None else given, splits)
    questions = [question for split in splits.values() for question in split]
    sizes = {name: len(split) for name, split in splits.items()}
    for question in questions:
        examples.require_enough(question.text, question.candidates, settings.shots)
    if isinstance(reward, ModelReward):
        checks.check_braces(alerts, reward.template, examples.examples + questions)
        reward.check(examples, questions, settings.shots)
    has_unseen_dev = len(checks.also_trained(splits, "dev")) < sizes["dev"]
    settings = dataclasses.replace(settings, chooses_on_train=not has_unseen_dev)
    trials = sample_trials(examples, questions, settings.shots)
    budget = run_budget(settings, sizes, UsageMeter(settings.prices, tokens_per_call(reward, trials)).affordable())
    checks.check_overlap(alerts, splits)
    planned = plan_of(settings.prices, budget, sizes["dev"] + sizes["test"], reward, trials)
    return examples, questions, sizes, settings, planned


def _learn_and_compare(
    splits: Splits,
    reward: Reward,
    settings: Settings,
    encoder: Encoder,
    run: RunFolder | None,
    alerts: Alerts,
    progress: bool,
) -> Selector:
    expected = tokens_per_call(reward, sample_trials(splits.pool, splits.questions, settings.shots))
    meter = UsageMeter(settings.prices, expected, run.path / saving.TOKENS if run else None)
    journal = run.path / saving.REWARDS if run else None
    calls = CallLog(splits, reward, alerts, meter, max_calls=settings.max_calls, journal=journal)

    def budget() -> Budget:
        """Under a cap on cost it follows what the calls so far have cost."""
        affordable = meter.affordable()
        if affordable is None:
            return run_budget(settings, splits.sizes, learnt=calls.used)
        cap = max(len(calls.paid) - settings.spent_calls, 0) + affordable
        try:
            return run_budget(settings, splits.sizes, cap, learnt=calls.used)
        except ConfigError:
            raise meter.cost_error() from None

    training = SelectionTraining(splits, calls, settings, lambda: budget().train, alerts)
    _learn(training, run, progress)
    training.race(1.0)
    (instruction,), template = calls.instructions, settings.template
    checks.check_rewards(alerts, calls, stopped=training.is_out_of_patience())
    methods, seed = Methods(training.policy, (), settings.seed), settings.seed
    policy_picks = picks_for(splits, methods, "learnt", splits.numbers("train"))
    if calls.varied():
        checks.check_collapse(alerts, splits, policy_picks)

    left = budget()
    if settings.screens and settings.learning.compare_calls is None:
        left = left.after_learning(calls.used, splits.sizes["train"] * math.perm(len(splits.pool), settings.shots))
    if training.is_out_of_patience():
        left = left.for_constant_reward()
    elif progress and (meter.is_capped or settings.extensions):
        _announce_cuts(left, settings.learning.train_calls, splits.sizes["dev"] + splits.sizes["test"])
    train_calls = dict.fromkeys(compared_methods(settings.zero_shot), 0)
    train_calls["learnt"] = calls.used
    if left.dev or left.test:
        with interruptible_progress("fixed set", left.fixed, progress) as on_progress:
            fixed = best_fixed_set(splits, calls, policy_picks, on_progress, budget=left.fixed, seed=seed)
        methods = Methods(training.policy, fixed, seed)
        train_calls["fixed"] = calls.used - train_calls["learnt"]

    choice, report = None, None
    if settings.chooses_on_train:
        choice = _choose(splits, calls, training, methods, settings, left, progress)
    method = choice.method if choice else "learnt"
    if left.dev or left.test:
        counts = {"dev": left.dev, "test": left.test}
        report = compare(
            splits,
            calls,
            methods,
            train_calls,
            counts,
            seed=seed,
            progress=progress,
            screened=left.screened,
            choice=choice,
        )
        left_out = 0 if training.is_out_of_patience() else sum(splits.sizes[name] - counts[name] for name in counts)
        report, method = dataclasses.replace(report, usage=meter.usage, left_out=left_out), report.chosen
        if template and len(given := template.instructions) > 1:
            report = dataclasses.replace(report, instruction=given[instruction], instructions=len(given))
    elif choice and progress:
        notice(str(choice))

    if run:
        saving.save_selector(run, settings, methods, method, instruction, report, alerts.findings, meter.usage)
        return saving.load(run.path, encoder=encoder, model=calls.model_reward)
    return Selector(
        splits.pool,
        methods,
        encoder,
        template=template and template.with_instruction(instruction),
        reward=(lambda: reward) if isinstance(reward, ModelReward) else None,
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
    names, observations = compared_methods(settings.zero_shot), calls.observations()
    if training.is_out_of_patience():  # All examples did alike, so only doing without them may differ.
        names = [name for name in names if name in ("zero-shot", "nearest")]
    elif not methods.fixed:
        names = [name for name in names if name not in ("random", "fixed")]

    def learnt_without(numbers: Sequence[int]) -> Methods:
        return Methods(training.policy_without(numbers, observations), (), settings.seed)

    with interruptible_progress("choose", budget.choice_calls, progress) as on_progress:
        return choose_on_train(
            splits,
            calls,
            methods,
            names,
            learnt_without,
            on_progress,
            count=budget.choice,
            seed=settings.seed,
            screened=budget.screened,
        )


def _announce_cuts(budget: Budget, train_calls: int, held_out: int) -> None:
    """For a cap whose effect was not known at the start."""
    compared = budget.dev + budget.test
    if compared < held_out or budget.train < train_calls:
        notice(
            f"The budget allows {budget.train:,} of the {train_calls:,} calls for learning, and {compared:,} of the "
            f"{held_out:,} held-out questions. For more, resume with a higher cap."
        )


def _learn(training: SelectionTraining, run: RunFolder | None, progress: bool) -> None:
    if run:
        restore(run, training, announce=False)
    # The reward of a round is no headline: it is of draws that explore, on questions that are being learnt.
    phase = Phase(
        "learn",
        "rounds",
        training.step,
        lambda: training.updates,
        training.total,
        headlines=("calls", "instructions", "tokens", "cost"),
        seconds=lambda: training.seconds,
    )
    Loop(training, run, progress=progress, keep=2).run(phase)
    if run:
        run.claim()  # The loop has let go, and the comparison is still to be written.
