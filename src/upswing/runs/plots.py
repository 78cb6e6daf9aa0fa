"""Learning curves and health metrics as a picture. Runs that differ only in their seed share a line and a band."""

import io
import json
import math
import warnings
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.metrics import METRICS
from upswing.runs.storage import reading, write_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PICTURE = "curves.png"
FORMATS = (".png", ".svg")
MOST_POINTS, COLUMNS = 400, 3
MOST_PANELS = 18
NEVER_DRAWN = "updates", "seconds", "lr"
PER_POLICY = {"return", "entropy"}  # Where a run has several policies, its other metrics are drawn only as means.
QUOTES, QUOTE_HEIGHT, QUOTE_LETTERS = 5, 0.24, 50  # Samples under the panels, inches for each, and letters a column.

Curves = dict[str, np.ndarray]  # For each metric its points `[n, 2]`, each an x and a value.


class Layout(NamedTuple):
    """Which metrics a kind of run draws. `x` names the metric along the bottom, or else it is the line's number.

    `others` are the run's own metrics that get no panel, each a name or the start of names, such as `info/`. Where
    they are given, whatever else was logged is the user's, and is drawn.
    """

    x: str | None
    x_label: str
    panels: tuple[str, ...]
    others: tuple[str, ...] | None = None

    def panels_for(self, logged: Iterable[str]) -> list[str]:
        if self.others is None:
            return list(self.panels)
        known, groups = (
            {*self.panels, *self.others, *NEVER_DRAWN, self.x},
            tuple(o for o in self.others if o.endswith("/")),
        )
        names = list(logged)
        policies = [name.removesuffix("lr") for name in names if name.endswith("/lr")]
        known |= {f"{policy}{name}" for policy in policies for name in known - PER_POLICY}
        added = [name for name in names if name not in known and not name.startswith(groups)]
        return [*self.panels, *added[:MOST_PANELS]]


AGENT = Layout(
    "steps",
    "env steps",
    ("rating", "return", "eval_return", "info/failure", "episode_length", "entropy", "kl", "explained_variance",
     "grad_norm", "policy_lag"),
    ("episodes", "steps_per_second", "policy_loss", "value_loss", "loss", "clip_fraction", "effective_samples",
     "entropy_weight", "gamma", "epochs", "action_std", "league_size", "policy_lag_max", "worker_seconds",
     "worker_restarts", "magnet_kl", "python_steps", "info/", "info_sum/", "eval_info/", "eval_info_sum/",
     "multiplier/", "return/"),
)  # fmt: skip


TEXT = Layout(
    None,
    "epochs, then rounds",
    ("train_nll", "held_out_nll", "reward", "discriminator_score", "accuracy", "entropy", "kl", "distinct"),
    ("step", "policy_loss", "discriminator_loss", "grad_norm", "length"),
)


TUNE = Layout(
    "updates",
    "steps",
    ("nll", "reward", "dev/reward", "dev/exact", "dev/nll", "kl", "length", "turns", "entropy", "distinct", "grad_norm",
     "accuracy"),
    ("epoch", "dev/truncated", "truncated", "learnt_from", "policy_loss", "clip_fraction", "discriminator_loss"),
)  # fmt: skip


PROMPTS = Layout(
    "round",
    "rounds",
    ("reward", "calls", "cost", "policy_loss", "value_loss", "entropy", "grad_norm", "effective_samples"),
)


SWEEP = Layout(None, "trials, as they ended", ("score",))


LAYOUTS = {"agent": AGENT, "text": TEXT, "tune": TUNE, "prompts": PROMPTS, "sweep": SWEEP}


def plot(
    paths: Iterable[str | PathLike[str]], out: str | PathLike[str], *, metrics: Sequence[str] | None = None
) -> Path:
    """Draw runs, or folders of runs, into a PNG or SVG file. `metrics` replaces the usual panels."""
    out = Path(out)
    if out.suffix.lower() not in FORMATS:
        raise ConfigError(f"Cannot draw {out}: the name must end in {' or '.join(FORMATS)}.")
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Any script.
        figure(find_runs(paths), metrics).savefig(data, format=out.suffix[1:].lower())
    write_bytes(out, data.getvalue())
    return out


def draw_run(run: RunFolder) -> None:
    """Put a run's own picture in its folder, if it has logged anything to draw. No run fails for want of one."""
    panels = LAYOUTS[run.kind].panels
    try:
        if any(line.get(name) is not None for line in run.each_metrics() for name in panels):
            plot([run.path], run.path / PICTURE)
    except RunError as error:
        warnings.warn(f"The run has no picture. {error}", UpswingWarning, stacklevel=2)


def find_runs(paths: Iterable[str | PathLike[str]]) -> list[RunFolder]:
    """Each path is a run, or a folder whose subfolders are."""
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        with reading(path):
            inside = [] if (path / CONFIG).exists() else sorted(config.parent for config in path.glob(f"*/{CONFIG}"))
        found |= {each.resolve(): each for each in inside or [path]}
    return [RunFolder.open(path) for path in found.values()]


def figure(runs: Sequence[RunFolder], metrics: Sequence[str] | None = None) -> "Figure":
    """One panel for each metric that any of the runs logged. Under a lone run of text stand some of its samples."""
    from matplotlib.figure import Figure  # Not pyplot, which would pick a backend for the user's whole program.

    if len(kinds := sorted({run.kind for run in runs})) != 1:
        raise ConfigError(f"Give runs of one kind to draw, not {' and '.join(kinds) or 'none'}.")
    layout = LAYOUTS[kinds[0]]
    logged = dict.fromkeys(name for run in runs for line in run.each_metrics() for name in line)
    limits = {f"info_sum/{name}": most for run in runs for name, most in (run.config.get("limits") or {}).items()}
    layout = layout._replace(panels=tuple(metrics or _with_limits(layout.panels_for(logged), limits)))
    curves = {run: read_curves(run, layout) for run in runs}
    panels = [name for name in layout.panels if any(name in own for own in curves.values())]
    if not panels or (metrics and len(panels) < len(metrics)):
        missing = next(name for name in layout.panels if name not in panels)
        hint = f"There is: {', '.join(sorted(logged))}." if logged else "Nothing has been logged yet."
        raise RunError(f"{runs[0].path / METRICS} has no {missing!r} to draw. {hint}")

    groups = by_setting(runs)
    columns = 2 if len(panels) == 4 else min(COLUMNS, len(panels))
    rows, legend = math.ceil(len(panels) / columns), 0.15 + 0.25 * math.ceil(len(groups) / columns)
    quotes = _quotes(runs[0], QUOTE_LETTERS * columns) if len(runs) == 1 and "sample" in logged else []
    below = QUOTE_HEIGHT * len(quotes)
    width, height = 4.2 * columns, 2.8 * rows + legend + below
    result = Figure((width, height), dpi=100)
    for place, quote in enumerate(quotes):
        result.text(0.7 / width, (below - QUOTE_HEIGHT * (place + 0.5)) / height, quote, fontsize=9, parse_math=False)
    # Fixed margins: matplotlib's own layout would draw everything twice.
    margins = {"left": 0.7 / width, "right": 1 - 0.25 / width, "bottom": (0.55 + below) / height}
    grid = result.add_gridspec(rows, columns, top=1 - (legend + 0.3) / height, wspace=0.22, hspace=0.45, **margins)
    lines: dict[str, Any] = {}
    for place, name in enumerate(panels):
        axes = result.add_subplot(grid[place])
        style_axes(axes, name, layout.x_label)
        if (most := limits.get(name.removeprefix("eval_"))) is not None:
            axes.axhline(most, color="C3", linestyle="--", linewidth=1)
        for number, (label, group) in enumerate(groups.items()):
            if seeds := [curves[run][name] for run in group if name in curves[run]]:
                lines[label] = _draw_band(axes, seeds, number)
    legend_of = result.legend(lines.values(), lines, loc="upper center", ncols=columns, frameon=False)
    for text in legend_of.get_texts():
        text.set_parse_math(False)
    return result


def _with_limits(panels: Sequence[str], limits: Collection[str]) -> list[str]:
    """A measure that has a limit is drawn straight after the return, and its multiplier last."""
    place = panels.index("return") + 1 if "return" in panels else 0
    multipliers = [name.replace("info_sum/", "multiplier/", 1) for name in limits]
    return [*panels[:place], *limits, *panels[place:], *multipliers]


def read_curves(run: RunFolder, layout: Layout) -> Curves:
    """The panels' finite values. A long run's are averaged down to `MOST_POINTS`."""
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for number, line in enumerate(run.each_metrics(), 1):
        x = line.get(layout.x or "", number)
        for name in layout.panels:
            if isinstance(value := line.get(name), int | float) and math.isfinite(value):
                points[name].extend((x, value))
    return {name: _thinned(np.frombuffer(flat).reshape(-1, 2)) for name, flat in points.items()}


def _quotes(run: RunFolder, letters: int) -> list[str]:
    """Samples from the first to the last, each with its place on the axis."""
    lines = [line for line in run.each_metrics() if isinstance(line.get("sample"), str)]
    quotes = []
    for place in np.linspace(0, len(lines) - 1, min(len(lines), QUOTES)).round().astype(int):
        line = lines[place]
        prompt = f"{str(line['prompt'])[-letters // 3 :]!r} \u2192 " if line.get("prompt") else ""
        quotes.append(f"{line.get('updates', place + 1):,}:  {prompt}{line['sample']!r}"[:letters])
    return quotes


def _thinned(points: np.ndarray) -> np.ndarray:
    edges = np.linspace(0, len(points), min(len(points), MOST_POINTS) + 1).round().astype(int)
    return np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None]


def by_setting(runs: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    groups: dict[str, list[RunFolder]] = defaultdict(list)
    for run in runs:
        # Envs that were given as code have no name, so only a shared folder says that they are the same.
        place = str(run.path.resolve().parent) if run.config.get("env", "") is None else None
        groups[json.dumps([place, _without_seed(run.config)], sort_keys=True)].append(run)
    named: dict[str, list[RunFolder]] = {}
    for group in groups.values():
        label = str(group[0].path)
        if len(group) > 1:
            folder = group[0].path.parent
            alone = [run for run in runs if run.path.parent == folder] == group
            label = f"{folder if alone and folder.name else f'{label}, ...'} ({len(group)} seeds)"
        named[label] = group
    return named


def _without_seed(config: Any, own: Collection[str] = ()) -> Any:
    """And without what was worked out from the seed's own first rollout, or from its pace."""
    if not isinstance(config, dict):
        return config
    own = {*own, "seed", "job", "cache", "imitation_updates", *config.get("chosen", ())}
    if config.get("target_seconds"):
        own |= {"target_steps", "aims"}
    return {key: _without_seed(value, own) for key, value in config.items() if key not in own}


def style_axes(axes: "Axes", name: str, x_label: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_title(name.replace("_", " "), loc="left", fontsize=11, y=1, parse_math=False)
    axes.set_xlabel(x_label, fontsize=9, color="0.35")
    axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
    axes.yaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter="{x:.6g}")
    axes.tick_params(labelsize=9, colors="0.35", length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)


def _draw_band(axes: "Axes", seeds: Sequence[np.ndarray], number: int) -> Any:
    """The mean over the seeds that reached each x, in a band from the lowest to the highest."""
    x = np.unique(np.concatenate([points[:, 0] for points in seeds]))
    values = np.stack([np.interp(x, points[:, 0], points[:, 1], left=np.nan, right=np.nan) for points in seeds])
    color, dashes = f"C{number}", ("-", "--", ":")[number // 10 % 3]
    if len(seeds) > 1:
        axes.fill_between(x, np.nanmin(values, 0), np.nanmax(values, 0), color=color, alpha=0.2, linewidth=0)
    marker = "o" if len(x) < 20 else None
    return axes.plot(x, np.nanmean(values, 0), color=color, linestyle=dashes, linewidth=1.4, marker=marker, ms=3)[0]
