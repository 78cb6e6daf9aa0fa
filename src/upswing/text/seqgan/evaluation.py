"""Quality and diversity together. Either alone can be bought with the other, by changing the temperature."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from upswing.base.errors import ConfigError
from upswing.base.settings import checked
from upswing.runs.storage import write_bytes, writing
from upswing.text.files import Lines, read_lines
from upswing.text.seqgan.bleu import bleu, self_bleu
from upswing.text.seqgan.generator import Generator
from upswing.text.seqgan.options import TEMPERATURES


@dataclass(frozen=True)
class Scores:
    """One generator at one temperature. BLEU grows with `references`, and self-BLEU with `samples`.

    `nll` is per token of the references, and `coverage` is the share of them that it covers. `bleu` and
    `self_bleu` are by order, 1 to 5. `copied` and `distinct` are shares of the samples.
    """

    temperature: float
    samples: int
    references: int
    nll: float
    coverage: float
    bleu: dict[int, float]
    self_bleu: dict[int, float]
    copied: float
    distinct: float


def evaluate(
    generator: Generator, references: Lines, *, temperature: float = 1.0, samples: int = 2000, seed: int = 0
) -> Scores:
    """Score fresh samples against `references`: a path or strings, which training never saw."""
    lines = list(read_lines(references).values())
    nll = generator.nll(lines, temperature=temperature)
    texts = generator.sample(checked("samples", samples, int, at_least=2), temperature=temperature, seed=seed)
    tokens = [generator.tokenize(text) for text in texts]
    return Scores(
        temperature=temperature,
        samples=len(texts),
        references=len(lines),
        nll=nll,
        coverage=generator.coverage(lines),
        bleu=bleu(tokens, [generator.tokenize(line) for line in lines]),
        self_bleu=self_bleu(tokens),
        copied=generator.copied(texts),
        distinct=len(set(texts)) / len(texts),
    )


def compare(
    generator: Generator,
    references: Lines,
    *,
    temperatures: Sequence[float] = TEMPERATURES,
    samples: int = 2000,
    seed: int = 0,
) -> dict[str, list[Scores]]:
    """`evaluate` at each temperature, for the `"pretrained"` and the `"adversarial"` generator."""
    temperatures = checked("temperatures", temperatures, tuple[float, ...], at_least=0.01)
    lines = list(read_lines(references).values())
    return {
        name: [evaluate(each, lines, temperature=t, samples=samples, seed=seed) for t in temperatures]
        for name, each in (("pretrained", generator.pretrained), ("adversarial", generator.adversarial))
    }


def table(curves: Mapping[str, Sequence[Scores]]) -> str:
    """A row of text for each generator and temperature."""
    lines = [f"{'generator':<12} temp    NLL  {'BLEU-2/3/4/5':<25}{'self-BLEU-2/3/4/5':<25}copied"]
    for name, curve in curves.items():
        for scores in curve:
            bleu, self_bleu = (" ".join(f"{by[n]:.3f}" for n in range(2, 6)) for by in (scores.bleu, scores.self_bleu))
            head = f"{name:<12}{scores.temperature:5.2f}{scores.nll:7.3f}"
            lines.append(f"{head}  {bleu}  {self_bleu}  {scores.copied:6.1%}")
    return "\n".join(lines)


def plot(curves: Mapping[str, Sequence[Scores]], path: str | PathLike[str], *, order: int = 4) -> None:
    """Draw BLEU against self-BLEU, a line for each generator. The better one is higher and further left."""
    from matplotlib.figure import Figure

    order, path = checked("order", order, int, at_least=1, at_most=5), Path(path)
    if not curves or not all(curves.values()):
        raise ConfigError("There are no scores to plot. Give what compare returned, for one or more temperatures.")
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.add_subplot()
    for index, (name, curve) in enumerate(curves.items()):
        curve = sorted(curve, key=lambda scores: scores.temperature)
        points = [(scores.self_bleu[order], scores.bleu[order]) for scores in curve]
        (line,) = axes.plot(*zip(*points, strict=True), marker="osD^v"[index % 5], markersize=4, label=name)
        for scores, point in zip(curve, points, strict=True):
            # Curves often lie on one another, so their labels go to opposite sides.
            offset = (5, -10) if index % 2 else (-16, 5)
            axes.annotate(
                f"{scores.temperature:g}",
                point,
                offset,
                textcoords="offset points",
                color=line.get_color(),
                size=8,
            )
    axes.set_xlabel(f"self-BLEU-{order} among {curve[0].samples:,} samples (left is more diverse)")
    axes.set_ylabel(f"BLEU-{order} against {curve[0].references:,} references")
    axes.set_title("Quality against diversity, by temperature")
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    data = io.BytesIO()
    try:
        figure.savefig(data, format=path.suffix[1:] or "png", dpi=130)
    except ValueError:
        raise ConfigError(f"Cannot draw into {path}. End its name with .png, .svg or .pdf.") from None
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, data.getvalue())
