import numpy as np
import pytest

from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.runs.folder import RunFolder
from upswing.runs.plots import LAYOUTS, MOST_POINTS, draw_run, figure, find_runs, plot, read_curves


def make_run(path, returns, **config):
    run = RunFolder.create(path, "agent", {"env": "Some-v0", **config})
    for update, value in enumerate(returns, 1):
        run.log({"steps": 10 * update, "return": value, "entropy": 0.5})
    return run


def test_seeds_share_a_band_and_other_settings_get_their_own_line(tmp_path):
    make_run(tmp_path / "fast" / "seed-0", [1, 2, 3], seed=0, lr=1)
    make_run(tmp_path / "fast" / "seed-1", [3, 6], seed=1, lr=1)
    make_run(tmp_path / "$slow^$", [float("nan"), 1, 1], seed=0, lr=2)
    drawn = figure(find_runs([tmp_path / "fast", tmp_path / "$slow^$"]))
    assert [axes.get_title("left") for axes in drawn.axes] == ["return", "entropy"]
    labels = [text.get_text() for text in drawn.legends[0].get_texts()]
    assert labels == [f"{tmp_path / 'fast'} (2 seeds)", str(tmp_path / "$slow^$")]
    mean, slow = drawn.axes[0].lines
    assert mean.get_xydata().tolist() == [[10, 2], [20, 4], [30, 3]] and slow.get_xdata().tolist() == [20, 30]
    (band,) = drawn.axes[0].collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 20} == {2, 6}
    drawn.savefig(tmp_path / "drawn.svg")


def test_a_long_run_is_averaged_down(tmp_path):
    points = read_curves(make_run(tmp_path, [0, 2] * MOST_POINTS), LAYOUTS["agent"])["return"]
    assert points.shape == (MOST_POINTS, 2) and np.all(points[:, 1] == 1) and points[0, 0] == 15


def test_text_and_prompt_runs_are_drawn(tmp_path):
    text, prompts = RunFolder.create(tmp_path / "t", "text", {}), RunFolder.create(tmp_path / "p", "prompts", {})
    draw_run(text)
    assert not (text.path / "curves.png").exists()
    text.log({"phase": "pretraining", "step": 1, "held_out_nll": 3.0})
    text.log({"phase": "adversarial", "step": 1, "held_out_nll": 2.0})
    prompts.log({"round": 1, "reward": 0.5})
    assert figure([text]).axes[0].lines[0].get_xydata().tolist() == [[1, 3], [2, 2]]
    draw_run(prompts)
    assert (prompts.path / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ConfigError, match="one kind"):
        figure([text, prompts])


def test_a_damaged_log_costs_a_run_only_its_picture(tmp_path):
    run = make_run(tmp_path, [1])
    (tmp_path / "metrics.jsonl").write_text("oops\n")
    with pytest.warns(UpswingWarning, match="no picture.*line 1"):
        draw_run(run)


def test_bad_requests_are_named(tmp_path):
    make_run(tmp_path, [1])
    with pytest.raises(ConfigError, match=r"\.png or \.svg"):
        plot([tmp_path], tmp_path / "config.json")
    with pytest.raises(RunError, match=r"no 'retrun' to draw\. There is: entropy, return, steps"):
        plot([tmp_path], tmp_path / "x.png", metrics=["entropy", "retrun"])
    with pytest.raises(RunError, match="does not exist"):
        plot([tmp_path / "absent"], tmp_path / "x.png")
