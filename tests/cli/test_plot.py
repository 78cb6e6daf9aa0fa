import subprocess
import sys
from xml.etree import ElementTree

from tests.runs.test_plots import make_run
from upswing.cli import main


def test_plot_writes_png_or_svg(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_run("a", [1, 2]), make_run("b", [2, 1], lr=2)
    assert main(["plot", "a"]) == 0 and (tmp_path / "a" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", "a", "b", "--out", "both.svg", "--metrics", "return"]) == 0
    assert ElementTree.parse("both.svg").getroot().tag.endswith("svg")
    assert main(["plot", "a", "--out", "no/such/folder.png"]) == 2 and "Cannot write" in capsys.readouterr().err


def test_plotting_does_not_wait_for_torch():
    check = "import sys, upswing.cli.plot, upswing.cli.resume; sys.exit(bool({'torch', 'matplotlib'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
