"""A sweep as a picture: the score against time and against each setting, and the finalists on fresh seeds."""

import io
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from upswing.runs.plots import style_axes
from upswing.runs.storage import write_bytes
from upswing.training.sweeps.search import Finalist, Search
from upswing.training.sweeps.space import Axis, Choices

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = 4
STYLES: dict[str, dict[str, Any]] = {
    "pruned": {"label": "pruned, at its last training return", "color": "0.65", "s": 14, "linewidths": 0},
    "failed": {"label": "failed, at the lowest score", "color": "C3", "s": 24, "marker": "x", "linewidths": 1},
    "complete": {"label": "complete", "color": "C0", "s": 20, "alpha": 0.7, "linewidths": 0},
    "best": {"label": "best on fresh seeds", "color": "C1", "s": 130, "marker": "*", "linewidths": 0},
}


def draw_sweep(search: Search, space: Mapping[str, Axis], finalists: list[Finalist], out: Path) -> None:
    """`finalists` are best first."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    trials, panels = sorted(search.trials, key=lambda line: line["trial"]), len(space) + 2
    scores = np.array([_height(line) for line in trials])
    scores[np.isnan(scores)] = np.nanmin(scores)
    states = np.array(["best" if line["trial"] == finalists[0].trial else line["state"] for line in trials])
    columns = min(COLUMNS, panels)
    figure = Figure((3.4 * columns, 2.6 * math.ceil(panels / columns) + 0.4), dpi=100, layout="constrained")
    places = (figure.add_subplot(math.ceil(panels / columns), columns, place + 1) for place in range(panels))

    def scatter(axes: "Axes", x: Any) -> None:
        for state, style in STYLES.items():
            if state in states:
                axes.scatter(np.asarray(x)[states == state], scores[states == state], **style)

    history, numbers = next(places), [line["trial"] for line in trials]
    style_axes(history, "score of each trial", "")
    scatter(history, numbers)
    leading = itertools.accumulate((line.get("score", -math.inf) for line in trials), max)
    history.step(numbers, list(leading), where="post", color="C0", linewidth=1)
    _draw_finalists(next(places), finalists)

    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(trials))
    for (name, axis), axes in zip(space.items(), places, strict=True):
        style_axes(axes, "", "")
        axes.set_title(name, loc="left", fontsize=11, y=1, parse_math=False)
        drawn = np.array([line["drawn"][name] for line in trials])
        if isinstance(axis, Choices):
            labels = [f"{value}" for value in axis.values]
            slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 26 else {}
            axes.set_xticks(range(len(labels)), labels, parse_math=False, **slant)
            axes.set_xlim(-0.5, len(labels) - 0.5)
        elif axis.log:
            axes.set_xscale("log")
            axes.tick_params(which="minor", length=0, labelsize=7, colors="0.35")
        else:
            axes.xaxis.set(major_locator=MaxNLocator(5, integer=axis.whole), major_formatter="{x:.6g}")
        scatter(axes, drawn + jitter if isinstance(axis, Choices) else drawn)
    figure.legend(*history.get_legend_handles_labels(), loc="outside upper center", ncols=len(STYLES), frameon=False)
    figure.savefig(data := io.BytesIO(), format="png")
    write_bytes(out, data.getvalue())


def _height(line: Mapping[str, Any]) -> float:
    return line["curve"][-1][1] if line["state"] == "pruned" else line.get("score", math.nan)


def _draw_finalists(axes: "Axes", finalists: list[Finalist]) -> None:
    style_axes(axes, "scores on fresh seeds", "")
    for place, finalist in enumerate(finalists):
        scores, color = np.array(finalist.scores, float), "C1" if place == 0 else "C0"
        axes.scatter(place + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1], scores, color=color, s=20, linewidths=0)
        if finalist.mean is not None:
            axes.hlines(finalist.mean, place - 0.3, place + 0.3, color=color, linewidth=1)
    axes.set_xticks(range(len(finalists)), [finalist.name for finalist in finalists])
