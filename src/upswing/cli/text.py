"""`upswing text`: train, resume, sample and evaluate a text generator."""

import dataclasses
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.cli.flags import parse, print_json, required
from upswing.config.fields import option
from upswing.config.text import TEMPERATURES, SeqGAN

if TYPE_CHECKING:
    from upswing.runs.folder import RunFolder
    from upswing.text import Generator, Scores

RUN = "The folder that training wrote to."
REWARD = "MODULE:FUNCTION, a function from a text to a number."
ENCODING = "The file's encoding, if it is not UTF-8, UTF-16 or Windows-1252."
JSON = "End the output with one JSON object."


@dataclass(frozen=True)
class Train:
    """Train a generator on a file with one sequence per line."""

    file: Positional[str] = required("The text to learn from.")
    run_dir: str | None = option(None, "Where to save the run. By default, a new folder under runs/.")
    seed: int | None = option(None, "By default one is drawn and recorded.")
    reward: str | None = option(None, f"{REWARD} It is added to the discriminator's score.")
    encoding: str | None = option(None, ENCODING)
    json: bool = option(False, JSON)


@dataclass(frozen=True)
class Resume:
    """Go on with a run that was stopped, or give it more rounds."""

    run: Positional[str] = required(RUN)
    rounds: int | None = option(None, "A new total of adversarial rounds.")
    reward: str | None = option(None, f"{REWARD} Needed if the run had one.")
    json: bool = option(False, JSON)


@dataclass(frozen=True)
class Sample:
    """Print samples, one on each line."""

    run: Positional[str] = required(RUN)
    n: Annotated[int, arg(aliases=["-n"])] = option(10, "How many.")
    temperature: float = option(1.0, "Lower is safer and less varied. 0 is greedy.")
    top_k: int | None = option(None, "Choose among only this many likeliest tokens.")
    prefix: str = option("", "Begin every sample with this text.")
    pretrained: bool = option(False, "Use the generator from before the adversarial rounds.")
    seed: int | None = option(None, "The same seed gives the same samples.")
    json: bool = option(False, JSON)


@dataclass(frozen=True)
class Eval:
    """Score both generators of a run against unseen text, and plot quality against diversity."""

    run: Positional[str] = required(RUN)
    file: Positional[str] = required("Reference lines that training never saw.")
    samples: int = option(2000, "Samples at each temperature. Self-BLEU grows with their number.")
    temperatures: tuple[float, ...] = option(TEMPERATURES, "Temperatures to sample at, besides 1.")
    plot: str | None = option(None, "Where to save the plot. By default, RUN/quality-diversity.png.")
    seed: int = option(0, "Seed of the samples.")
    encoding: str | None = option(None, ENCODING)
    json: bool = option(False, JSON)


def main(arguments: Sequence[str]) -> int:
    commands: dict[str, tuple[Callable[..., None], tuple[Any, ...]]] = {
        "train": (_train, (Train, SeqGAN())),
        "resume": (_resume, (Resume,)),
        "sample": (_sample, (Sample,)),
        "eval": (_eval, (Eval,)),
    }
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        summaries = "\n".join(f"  {name:<8}{flags[0].__doc__}" for name, (_, flags) in commands.items())
        print(f"usage: upswing text COMMAND [OPTIONS]\n\n{summaries}")
        return 0
    if name not in commands:
        raise ConfigError(f"{name!r} is not a text command. Choose from: {', '.join(commands)}.")
    command, flags = commands[name]
    command(*parse(f"upswing text {name}", flags[0].__doc__, rest, *flags))
    return 0


def resume(run: "RunFolder") -> int:
    """What `upswing resume RUN` does with a text run."""
    _resume(Resume(str(run.path)))
    return 0


def _train(flags: Train, config: SeqGAN) -> None:
    from upswing import text
    from upswing.runs.folder import fresh_path

    run_dir, reward = flags.run_dir or fresh_path(Path(flags.file).stem), _import_reward(flags.reward)
    generator = text.fit(flags.file, config, reward=reward, seed=flags.seed, run_dir=run_dir, encoding=flags.encoding)
    _report(generator, flags.json)


def _resume(flags: Resume) -> None:
    from upswing import text

    generator = text.resume(flags.run, reward=_import_reward(flags.reward), rounds=flags.rounds)
    _report(generator, flags.json)


def _sample(flags: Sample) -> None:
    from upswing import text

    generator = text.load(flags.run)
    samples = (generator.pretrained if flags.pretrained else generator).sample(
        flags.n, temperature=flags.temperature, top_k=flags.top_k, prefix=flags.prefix, seed=flags.seed
    )
    if flags.json:
        print_json({"samples": samples})
    else:
        _print_lines(samples)


def _eval(flags: Eval) -> None:
    from upswing import text
    from upswing.text.corpus import read_lines

    references = list(read_lines(flags.file, encoding=flags.encoding).values())
    temperatures = sorted({1.0, *flags.temperatures})
    curves = text.compare(
        text.load(flags.run), references, temperatures=temperatures, samples=flags.samples, seed=flags.seed
    )
    plain = curves["adversarial"][temperatures.index(1.0)]
    print(_table(curves))
    print(
        f"{plain.samples:,} samples against {plain.references:,} references. "
        f"NLL covers the {plain.coverage:.1%} of their tokens that the generator can write."
    )
    path = flags.plot or Path(flags.run, "quality-diversity.png")
    text.plot(curves, path)
    print(f"Plot: {path}")
    if flags.json:
        rows = {name: [dataclasses.asdict(scores) for scores in curve] for name, curve in curves.items()}
        print_json({**dataclasses.asdict(plain), "curves": rows, "plot": str(path)})


def _table(curves: "dict[str, list[Scores]]") -> str:
    lines = [f"{'generator':<12} temp    NLL  {'BLEU-2/3/4/5':<25}{'self-BLEU-2/3/4/5':<25}copied"]
    for name, curve in curves.items():
        for scores in curve:
            bleu, self_bleu = (" ".join(f"{by[n]:.3f}" for n in range(2, 6)) for by in (scores.bleu, scores.self_bleu))
            head = f"{name:<12}{scores.temperature:5.2f}{scores.nll:7.3f}"
            lines.append(f"{head}  {bleu}  {self_bleu}  {scores.copied:6.1%}")
    return "\n".join(lines)


def _report(generator: "Generator", as_json: bool) -> None:
    samples, run_dir = generator.sample(5, seed=0), generator.run_dir
    notice(f"Saved in {run_dir}. For more samples than these, run: upswing text sample {run_dir}")
    if as_json:
        findings = [dataclasses.asdict(finding) for finding in generator.findings]
        print_json({"run_dir": str(run_dir), "samples": samples, "findings": findings})
    else:
        _print_lines(samples)


def _print_lines(lines: Sequence[str]) -> None:
    """Text in any script must survive a console or a pipe whose encoding lacks it."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def _import_reward(name: str | None) -> Any:
    if name is None:
        return None
    # Unlike `python -m`, an installed command does not look for modules in the current folder.
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import the reward {name!r}: {error}. For score() in ./rewards.py, write rewards:score."
        ) from None
