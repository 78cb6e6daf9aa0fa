"""The manual's code and the examples run."""

import os
import re
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name_of)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_a_link_is_checked_with_its_anchor():
    assert leads_somewhere("README.md#limits", PAGES[1]) and not leads_somewhere("README.md#limit", PAGES[1])


def printed(capsys, monkeypatch, example, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *arguments])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return float(re.search(r"-?\d+\.\d+", capsys.readouterr().out)[0])


@pytest.mark.slow
def test_the_demo_beats_its_rule_and_draws_its_curve(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--steps=1500000"])
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    assert demo["ours"] > demo["rule"] + 10 and Path(demo["run_dir"], "curves.png").exists()


@pytest.mark.slow
def test_the_readmes_example_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    code = re.search(r"^```py\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL)[1]
    exec(code.replace("seconds=60", "200_000"), {})
    ours, rule = map(float, capsys.readouterr().out.split())
    assert rule > 18_000 and ours > 0.8 * rule


@pytest.mark.slow
def test_the_task_example_learns(capsys, monkeypatch):
    assert printed(capsys, monkeypatch, "task.py") > -12  # Standing still earns about -76.


@pytest.mark.slow
def test_supervised_levers_need_their_messages(capsys, monkeypatch):
    talking, muted = (
        printed(capsys, monkeypatch, "supervised_levers.py", "--updates=600", *more) for more in ([], ["--mute"])
    )
    assert talking > 0.8 > 0.65 > muted


def test_the_reference_is_as_the_docstrings_are():
    made = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert (ROOT / "docs" / "reference" / "names.md").read_text() == made, "Run: make reference"


@pytest.mark.slow
def test_metrics_reach_mlflow_and_wandb_offline(tmp_path):
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    homes = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    command, variables = [sys.executable, ROOT / "examples" / "tracking.py"], os.environ | quiet | homes
    printed = subprocess.run(command, cwd=tmp_path, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        step, last = store.execute("select step, value from metrics where key = 'return' order by step desc").fetchone()
    assert step == 4096 and f"{last:.3f}" in printed
    assert b"episode_length" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_the_page_of_decisions_has_the_env_that_is_benchmarked():
    code = (ROOT / "examples" / "dispatch.py").read_text().split("\n", 2)[2]
    assert code in (ROOT / "docs" / "decisions.md").read_text()
