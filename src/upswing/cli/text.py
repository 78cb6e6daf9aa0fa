"""`upswing text`: tune a language model, or train and steer a small generator. Resume, sample and evaluate either."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from upswing.base.errors import ConfigError, DataError
from upswing.base.flat_settings import flag_for
from upswing.base.progress import notice
from upswing.base.settings import option
from upswing.cli.flags import Group, names_in, parse, print_json, required
from upswing.text.seqgan.options import FIXED_BY_PRETRAINING, TEMPERATURES, SeqGAN
from upswing.text.tuning.options import Tuning

if TYPE_CHECKING:
    from upswing.runs.folder import RunFolder
    from upswing.text import Generator, TunedModel

RUN = "The folder that training wrote to."
REWARD = "MODULE:FUNCTION, a function from a text to a number."
ENCODING = "The file's encoding. By default it is UTF-8, or guessed."
COLUMN = "If the file is a table, the column to use."
OUTPUT_COLUMN = "The column of labels, if it is not completion."
ENV = "MODULE:CLASS, which answers each reply until it ends the episode."
JSON = "End the output with one JSON object."
# --chat and --no-chat take no value. With neither, the model decides.
CHAT = Annotated[bool, arg(help_behavior_hint="")]


@dataclass(frozen=True, kw_only=True)
class NewRun:
    """The flags of every command that starts a run."""

    run_dir: str | None = option(None, "Where to save the run. By default, a new folder under runs/.")
    seed: int | None = option(None, "By default one is drawn and recorded.")
    device: str = option("cpu", "A torch device, such as cuda.")
    tensorboard: bool = option(False, "Also log the metrics for TensorBoard.")
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, JSON)

    def keywords(self, name: str) -> dict[str, Any]:
        from upswing.runs.folder import fresh_path

        shared = {option: getattr(self, option) for option in ("seed", "device", "tensorboard", "progress")}
        return {"run_dir": self.run_dir or fresh_path(name), **shared}


@dataclass(frozen=True)
class Tune:
    """Tune a pretrained language model on labelled rows, toward a reward, or both."""

    model: Positional[str] = required("A Hugging Face name, or the folder of a model or an adapter.")
    rows: Positional[str | None] = option(None, "A file of lines, or a table. Without it, texts start from nothing.")
    dev: str | None = option(None, "Rows to evaluate on as it trains. The best model is kept.")
    prompts: str | None = option(None, "Further rows, such as prompts with no labels for the reward.")
    reward: tuple[str, ...] = option((), "MODULE:FUNCTION, from a prompt and a completion to a number. Or several.")
    env: str | None = option(None, ENV)
    classifier: str | None = option(None, "A Hugging Face classifier, as a reward.")
    label: str | None = option(None, "The classifier's label whose probability is the reward.")
    with_prompt: bool = option(False, "The classifier reads the prompt too.")
    real: str | None = option(None, "A file of real texts. A discriminator rewards completions that pass for them.")
    real_column: str | None = option(None, "If that file is a table, the column to use.")
    column: str | None = option(None, "If the rows are a table, the column of prompts.", also="input_column")
    output_column: str | None = option(None, OUTPUT_COLUMN)
    encoding: str | None = option(None, ENCODING)


@dataclass(frozen=True)
class Train:
    """Train a small generator on a file with one sequence per line."""

    file: Positional[str] = required("The text to learn from.")
    reward: str | None = option(None, f"{REWARD} It takes the discriminator's place, unless you name one.")
    column: str | None = option(None, COLUMN, also="input_column")
    encoding: str | None = option(None, ENCODING)


@dataclass(frozen=True)
class Steer:
    """Tune a saved small generator toward a new reward, as a new run."""

    run: Positional[str] = required(RUN)
    reward: str = required(REWARD)


@dataclass(frozen=True)
class Resume:
    """Go on with a run that was stopped, or give it more steps."""

    run: Positional[str] = required(RUN)
    steps: int | None = option(None, "The new total of steps, or of a small generator's rounds.", also="rounds")
    reward: tuple[str, ...] = option((), "MODULE:FUNCTION. Needed for each function that the run had as a reward.")
    env: str | None = option(None, "MODULE:CLASS. Needed if the run had an env.")
    data: str | None = option(None, "The file of text or rows again, if the run has lost its copy.")
    dev: str | None = option(None, "Its dev rows again, likewise.")
    device: str | None = option(None, "Another torch device.")
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, JSON)


@dataclass(frozen=True)
class Sample:
    """Print samples, one on each line."""

    run: Positional[str] = required(RUN)
    file: Positional[str | None] = option(None, "A file of prompts, in place of --prompt.")
    n: Annotated[int | None, arg(aliases=["-n"])] = option(
        None, "How many for each prompt. By default 10, or 1 for a file or a model that learnt from labels alone."
    )
    temperature: float | None = option(None, "Lower is safer and less varied. 0 is greedy. By default as in training.")
    top_k: int | None = option(None, "Choose among only this many likeliest tokens.")
    prompt: str = option("", "A tuned model's prompt, or what a small generator's samples begin with.", also="prefix")
    max_new_tokens: int | None = option(None, "Most tokens to write. By default as in training.")
    column: str | None = option(None, COLUMN, also="input_column")
    encoding: str | None = option(None, ENCODING)
    pretrained: bool = option(False, "Use the small generator from before the rounds, even if it is the worse.")
    adversarial: bool = option(False, "Use the one from after them.")
    seed: int | None = option(None, "The same seed gives the same samples.")
    device: str = option("cpu", "A torch device, such as cuda.")
    json: bool = option(False, JSON)


@dataclass(frozen=True)
class Eval:
    """Score a tuned model's answers to a file of rows, or plot a small generator's quality against its diversity."""

    run: Positional[str] = required(RUN)
    file: Positional[str] = required("Rows, or reference lines, that training never saw.")
    column: str | None = option(None, COLUMN, also="input_column")
    encoding: str | None = option(None, ENCODING)
    device: str = option("cpu", "A torch device, such as cuda.")
    json: bool = option(False, JSON)


@dataclass(frozen=True)
class TunedEval:
    """For a tuned model."""

    reward: tuple[str, ...] = option((), "MODULE:FUNCTION, to score the answers by besides their labels. Or several.")
    env: str | None = option(None, ENV)
    output_column: str | None = option(None, OUTPUT_COLUMN)
    max_new_tokens: int | None = option(None, "Most tokens to write. By default as in training.")


@dataclass(frozen=True)
class GeneratorEval:
    """For a small generator."""

    samples: int = option(2000, "Samples at each temperature. Self-BLEU grows with their number.")
    temperatures: tuple[float, ...] = option(TEMPERATURES, "Temperatures to sample at, besides 1.")
    plot: str | None = option(None, "Where to save the plot. By default, RUN/quality-diversity.png.")
    seed: int = option(0, "Seed of the samples.")


def main(arguments: Sequence[str]) -> int:
    commands: dict[str, tuple[Callable[..., None], tuple[Any, ...]]] = {
        "tune": (_tune, (Tune, NewRun, Tuning(chat=False))),
        "train": (_train, (Train, NewRun, SeqGAN())),
        "steer": (_steer, (Steer, NewRun, Group(SeqGAN(), without=FIXED_BY_PRETRAINING))),
        "resume": (_resume, (Resume,)),
        "sample": (_sample, (Sample,)),
        "eval": (_eval, (Eval, TunedEval(), GeneratorEval())),
    }
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        summaries = "\n".join(f"  {name:<8}{flags[0].__doc__}" for name, (_, flags) in commands.items())
        print(f"usage: upswing text COMMAND [OPTIONS]\n\n{summaries}")
        return 0
    if name not in commands:
        raise ConfigError(f"{name!r} is not a text command. Choose from: {', '.join(commands)}.")
    command, flags = commands[name]
    *given, last = parse(f"upswing text {name}", flags[0].__doc__, rest, *flags, kinds={"chat": CHAT})
    if isinstance(last, Tuning) and not {"chat", "no_chat"} & set(names_in(rest)):
        last = dataclasses.replace(last, chat=None)
    command(*given, last)
    return 0


def resume(arguments: Sequence[str]) -> int:
    """What `upswing resume` does with a text run."""
    return main(["resume", *arguments])


def _tune(flags: Tune, new: NewRun, config: Tuning) -> None:
    if (flags.label or flags.with_prompt) and not flags.classifier:
        raise ConfigError("--label and --with-prompt are a classifier's. Name it with --classifier.")
    from upswing import text
    from upswing.text.calling import import_named

    rewards = list(map(import_named, flags.reward))
    if flags.classifier:
        rewards.append(text.Classifier(flags.classifier, flags.label, with_prompt=flags.with_prompt))
    if flags.real:
        rewards.append(text.Discriminator(flags.real, column=flags.real_column, encoding=flags.encoding))
    options = {name: getattr(flags, name) for name in ("dev", "prompts", "column", "output_column", "encoding")}
    options |= {"env": flags.env and import_named(flags.env, "env"), **new.keywords(Path(flags.model).name)}
    _report_tuned(text.tune(flags.model, flags.rows, rewards, config=config, **options), new.json)


def _train(flags: Train, new: NewRun, config: SeqGAN) -> None:
    from upswing import text
    from upswing.text.calling import import_named

    reward = None if flags.reward is None else import_named(flags.reward)
    options = {"column": flags.column, "encoding": flags.encoding, **new.keywords(Path(flags.file).stem)}
    _report(text.fit(flags.file, config, reward=reward, **options), new.json)


def _steer(flags: Steer, new: NewRun, config: SeqGAN) -> None:
    from upswing import text
    from upswing.text.calling import import_named

    _report(text.steer(flags.run, import_named(flags.reward), config, **new.keywords("steered")), new.json)


def _resume(flags: Resume) -> None:
    from upswing import text
    from upswing.text.calling import import_named

    rewards = list(map(import_named, flags.reward))
    options = {name: getattr(flags, name) for name in ("steps", "data", "dev", "device", "progress")}
    options["env"] = flags.env and import_named(flags.env, "env")
    result = text.resume(flags.run, reward=rewards[0] if len(rewards) == 1 else rewards or None, **options)
    (_report_tuned if isinstance(result, text.TunedModel) else _report)(result, flags.json)


def _sample(flags: Sample) -> None:
    from upswing.text.runs import sample

    if flags.file and not Path(flags.file).exists():
        raise DataError(f"There is no file {flags.file!r}. If that is the prompt itself, give it as --prompt.")
    samples = sample(flags.run, **{name: value for name, value in vars(flags).items() if name not in ("run", "json")})
    if flags.json:
        print_json({"samples": samples})
    else:
        _print_lines(samples)


def _eval(flags: Eval, tuned: TunedEval, small: GeneratorEval) -> None:
    from upswing.runs.folder import RunFolder

    run = RunFolder.open(flags.run, "text", "tune")
    other = small if run.kind == "tune" else tuned
    for name, value in vars(other).items():
        if value != getattr(type(other), name):
            kind = "a small generator" if other is small else "a tuned language model"
            raise ConfigError(f"{flag_for(name)} is for {kind}, and {flags.run} holds none.")
    if run.kind == "tune":
        _eval_tuned(run, flags, tuned)
    else:
        _eval_generator(flags, small)


def _eval_tuned(run: "RunFolder", flags: Eval, own: TunedEval) -> None:
    from upswing.text.calling import import_named
    from upswing.text.runs import evaluate_tuned
    from upswing.text.tuning.evaluation import as_text

    if run.config.get("env") and not own.env:
        raise ConfigError(f"{run.path} was trained with the env {run.config['env']}. Give it as --env MODULE:CLASS.")
    options: dict[str, Any] = {"column": flags.column, "output_column": own.output_column, "encoding": flags.encoding}
    options |= {"env": own.env and import_named(own.env, "env"), "max_new_tokens": own.max_new_tokens}
    figures = evaluate_tuned(run, flags.file, list(map(import_named, own.reward)), flags.device, **options)
    print(f"On {figures['rows']:,} rows, answered greedily: {as_text(figures)}.")
    if flags.json:
        print_json(figures)


def _eval_generator(flags: Eval, own: GeneratorEval) -> None:
    from upswing import text
    from upswing.text.files import read_lines
    from upswing.text.seqgan.evaluation import table

    references = list(read_lines(flags.file, encoding=flags.encoding, column=flags.column).values())
    temperatures = sorted({1.0, *own.temperatures})
    generator = text.load(flags.run, device=flags.device)
    curves = text.compare(generator, references, temperatures=temperatures, samples=own.samples, seed=own.seed)
    plain = curves["adversarial"][temperatures.index(1.0)]
    print(table(curves))
    print(
        f"{plain.samples:,} samples against {plain.references:,} references. "
        f"NLL covers the {plain.coverage:.1%} of their tokens that the generator can write."
    )
    path = own.plot or Path(flags.run, "quality-diversity.png")
    text.plot(curves, path)
    print(f"Plot: {path}")
    if flags.json:
        rows = {name: [dataclasses.asdict(scores) for scores in curve] for name, curve in curves.items()}
        print_json({**dataclasses.asdict(plain), "curves": rows, "plot": str(path)})


def _report(generator: "Generator", as_json: bool) -> None:
    samples, run_dir = generator.recommended.sample(5, seed=0), generator.run_dir
    notice(f"Saved in {run_dir}. For more samples than these, run: upswing text sample {shlex.quote(str(run_dir))}")
    if as_json:
        nll = {each.name: each.held_out_nll for each in (generator.pretrained, generator.adversarial)}
        print_json({**_facts(generator), "samples": samples, "held_out_nll": nll, "better": generator.better.name})
    else:
        _print_lines(samples)


def _report_tuned(tuned: "TunedModel", as_json: bool) -> None:
    run_dir = shlex.quote(str(tuned.run_dir))
    notice(f"Saved. from_pretrained opens {run_dir}/model. To try it: upswing text sample {run_dir} --prompt TEXT")
    if as_json:
        print_json({**tuned.metrics, "evaluations": tuned.evaluations, **_facts(tuned)})


def _facts(result: "Generator | TunedModel") -> dict[str, Any]:
    return {"run_dir": str(result.run_dir), "findings": [dataclasses.asdict(finding) for finding in result.findings]}


def _print_lines(samples: Sequence[str]) -> None:
    """A sample's own line ends are spelt out. `--json` keeps them."""
    for sample in samples:
        print("\\n".join(sample.splitlines()))
