import io
import json
import subprocess
import sys

import pytest

from upswing import cli, text
from upswing.cli.text import resume
from upswing.runs.folder import RunFolder

QUICK = ["--mle-epochs", "2", "--rounds", "2", "--size", "8", "--batch-size", "16", "--seed", "0"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, lines):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lines.txt").write_text("\n".join(lines))

    def run(*arguments, code=0):
        assert cli.main(["text", *arguments]) == code
        output = capsys.readouterr()
        return (output.err if code else output.out).splitlines()

    return run


def test_train_sample_and_eval(command, tmp_path):
    run = json.loads(command("train", "lines.txt", *QUICK, "--json")[-1])["run_dir"]
    generator = text.load(run)
    assert command("sample", run, "-n", "7", "--seed", "1") == generator.sample(7, seed=1)
    assert command("sample", run, "--pretrained", "--prefix", "a", "--top-k", "3", "--seed", "1") == (
        generator.pretrained.sample(10, prefix="a", top_k=3, seed=1)
    )
    result = json.loads(command("eval", run, "lines.txt", "--samples", "50", "--temperatures", "0.7", "--json")[-1])
    assert result["nll"] == generator.adversarial.nll("lines.txt")
    assert [scores["temperature"] for scores in result["curves"]["pretrained"]] == [0.7, 1]
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")


def test_a_reward_is_imported_only_from_the_command_line(command, tmp_path):
    (tmp_path / "lengths.py").write_text("score = len")
    command("train", "lines.txt", *QUICK, "--run-dir", "run", "--reward", "lengths:score")
    del sys.modules["lengths"]
    command("sample", "run")
    assert "--reward" in command("resume", "run", "--rounds", "3", code=2)[-1]
    assert "lengths" not in sys.modules
    command("resume", "run", "--rounds", "3", "--reward", "lengths:score")
    assert RunFolder.open("run").metrics()[-1]["step"] == 3


@pytest.mark.slow
def test_resume_finishes_a_run(command):
    command("train", "lines.txt", *QUICK, "--run-dir", "run")
    run = RunFolder.open("run")
    run.update_config({"options": run.config["options"] | {"rounds": 4}})
    assert resume(["run"]) == 0
    assert run.load()["done"]["adversarial"] == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "absent.txt"], "absent.txt"),
        (["train", "lines.txt", "--rounds", "-1"], "rounds must be at least 0"),
        (["train", "lines.txt", "--reward", "absent:score"], "Cannot import the reward"),
        (["sample", "."], "not a run folder"),
        (["sample", ".", "Once upon a time"], "give it as --prompt"),
        (["generate"], "not a text command"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_run(command, tmp_path, arguments, cause):
    assert cause in command(*arguments, code=2)[-1]
    assert not (tmp_path / "runs").exists()


def test_help_does_not_import_torch():
    script = (
        "import atexit, sys; from upswing.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules));"
        "main(['text', '--help']); main(['text', 'train', '--help'])"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--mle-epochs" in output
    assert output.split()[-1] == "False"


@pytest.mark.slow
def test_samples_that_the_output_cannot_encode_are_escaped(command, tmp_path, monkeypatch):
    (tmp_path / "lines.txt").write_text("\n".join(f"猫 {n}" for n in range(40)), "utf-8")
    command("train", "lines.txt", *QUICK, "--run-dir", "run")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    command("sample", "run", "--prefix", "猫", "-n", "1")
    assert output.buffer.getvalue().startswith(rb"\u732b")
