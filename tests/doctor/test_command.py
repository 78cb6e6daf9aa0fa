import json
import subprocess
import sys
from pathlib import Path

import pytest

from upswing.cli import main

CORPUS = Path(__file__).parent / "corpus"
STALE = (CORPUS / "faulty" / "stale_gradient.py").read_text()


@pytest.fixture
def doctor(tmp_path, capsys, monkeypatch):
    """Runs the command on a script with the given text, and returns its exit code and both outputs."""
    monkeypatch.chdir(tmp_path)

    def run(source, *flags, arguments=()):
        Path("script.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        return main(["doctor", *flags, "script.py", *arguments]), *capsys.readouterr()

    return run


def test_a_finding_shows_its_source_line_and_goes_into_the_report(doctor, tmp_path):
    code, out, _ = doctor(STALE, "--report", "out/report.json")
    (finding,) = json.loads(Path("out/report.json").read_text())
    assert code == 1
    assert finding.keys() == {"code", "message", "file", "line"}
    assert f"[stale-gradient] {tmp_path / 'script.py'}:{finding['line']}" in out
    assert STALE.splitlines()[finding["line"] - 1].strip() in out


def test_the_script_gets_its_arguments_its_folder_and_its_name(doctor):
    Path("beside.py").write_text("WORD = 'found'")
    source = "import sys, beside\nprint(__name__, beside.WORD, sys.argv[1:])\nsys.exit(0)"
    argv = sys.argv
    code, out, _ = doctor(source, "--json", arguments=["--report", "x", "-h"])
    assert (code, sys.argv) == (0, argv)
    assert "__main__ found ['--report', 'x', '-h']" in out
    assert json.loads(out.splitlines()[-1])["findings"] == []


def test_an_explained_crash_shows_the_scripts_own_traceback(doctor):
    code, out, err = doctor((CORPUS / "faulty" / "detached_argmax.py").read_text())
    assert code == 1
    assert "does not require grad" in err
    assert "upswing" not in err.replace(str(Path(sys.prefix)), "").replace(str(Path.cwd()), "")
    assert "[detached-graph]" in out
    assert "unexplained" not in out


@pytest.mark.parametrize("source", ["1 / 0", "raise SystemExit(4)", "def broken(:"])
def test_an_unexplained_crash_never_exits_0(doctor, source):
    code, out, _ = doctor(source, "--report", "report.json")
    assert (code, json.loads(Path("report.json").read_text())) == (3, [])
    assert "unexplained" in out


def test_a_finding_does_not_explain_another_crash(doctor):
    code, out, _ = doctor(STALE + "1 / 0")
    assert code == 1
    assert "ZeroDivisionError is unexplained" in out


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupted_script_is_still_reported(doctor, name):
    stop = f"import signal\nsignal.signal(2, signal.default_int_handler)\nsignal.raise_signal(signal.{name})"
    assert doctor(stop)[0] == 130
    code, out, _ = doctor(STALE + stop)
    assert code == 1
    assert "[stale-gradient]" in out


def test_updates_stops_an_endless_script(doctor):
    assert doctor(STALE.replace("range(4)", "range(10**9)"), "--updates", "5")[0] == 1


def test_a_script_saved_on_windows_reads_the_same(doctor):
    assert doctor(b"\xef\xbb\xbf" + STALE.replace("\n", "\r\n").encode()) == doctor(STALE)


def test_the_report_stays_put_when_the_script_changes_folder(doctor):
    doctor("import os\nos.mkdir('inner')\nos.chdir('inner')", "--report", "report.json")
    assert Path.cwd().name != "inner"
    assert Path("report.json").exists()


def test_an_env_is_checked(capsys):
    assert main(["doctor", "--env", "CartPole-v1"]) == 0
    assert "no findings" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "one thing"),
        (["--env", "CartPole-v1", __file__], "one thing"),
        (["missing.py"], "Cannot read"),
        (["--updates", "0", __file__], "at least 1"),
        (["--report", __file__, __file__], "overwrite"),
        (["--report", str(CORPUS), __file__], "Cannot write"),
        (["--env", "CartPol-v1"], "CartPole-v1"),
    ],
)
def test_bad_input_exits_2(arguments, words, capsys):
    assert main(["doctor", *arguments]) == 2
    assert words in capsys.readouterr().err


BARE = """
import sys, types
sys.modules.update(dict.fromkeys(["numba", "tyro", "rich", "safetensors", "matplotlib", "charset_normalizer"]))
sys.modules["gymnasium"] = {gymnasium}
from upswing.cli import main
sys.exit(main(["doctor", sys.argv[1]]))
"""
OLD = (
    "types.ModuleType('gymnasium'); vars(sys.modules['gymnasium']).update(__version__='0.29.1', __spec__=sys.__spec__)"
)


@pytest.mark.slow
@pytest.mark.parametrize("gymnasium", ["None", OLD], ids=["no gymnasium", "old gymnasium"])
def test_it_needs_only_torch(gymnasium):
    command = [sys.executable, "-c", BARE.format(gymnasium=gymnasium), CORPUS / "faulty" / "stale_gradient.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "[stale-gradient]" in done.stdout
