"""The manual's code and the examples run."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def printed(capsys, monkeypatch, example, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *arguments])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return float(re.search(r"-?\d+\.\d+", capsys.readouterr().out)[0])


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
    assert (ROOT / "docs" / "reference.md").read_text() == made, "Run: make reference"
