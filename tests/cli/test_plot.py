import io
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.runs.test_plots import make_run
from upswing.cli import main


def test_plot_writes_png_or_svg(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_run("a", [1, 2]), make_run("b", [2, 1], lr=2)
    assert main(["plot", "a"]) == 0 and (tmp_path / "a" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", "a", "b", "--out", "both.svg", "--metrics", "return"]) == 0
    assert ElementTree.parse("both.svg").getroot().tag.endswith("svg")
    assert main(["plot", "a", "--out", "no/such/folder.png"]) == 2 and "Cannot write" in capsys.readouterr().err


def test_no_command_waits_for_torch_to_read_its_flags():
    imports = "import sys, upswing.cli.results, upswing.cli.agent, upswing.cli.sweep"
    check = f"{imports}; sys.exit('torch' in sys.modules or 'matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
def test_a_name_that_the_output_cannot_encode_is_escaped(errors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", errors, write_through=True))
    make_run("caf\xe9", [1, 2])
    assert main(["plot", "caf\xe9"]) == 0 and sys.stdout.buffer.getvalue().startswith(rb"caf\xe9")
