"""Flags that are given twice, the usage, and output that nobody reads."""

import json
import os
import subprocess
import sys

import pytest

from upswing.base.errors import ConfigError
from upswing.cli import main, prompts
from upswing.cli.flags import parse
from upswing.cli.results import PlotFlags
from upswing.cli.train import read
from upswing.prompts.options import Columns, ModelOptions


def parsed(config, *arguments):
    return parse("upswing", "", arguments, config)[0]


def test_texts_are_joined():
    options = parsed(ModelOptions, "--system", "Be brief.", "--model=hf:m", "--system=--a=b {c}")
    assert options.system == "Be brief.\n--a=b {c}"


def test_lists_are_joined():
    assert parsed(Columns(), "--fields", "a", "b", "--encoding=ascii", "--fields=c").fields == ("a", "b", "c")
    assert parsed(prompts.Edits(), "--remove", "3", "--remove", "7").remove == (3, 7)
    command = parsed(PlotFlags, "run", "--metrics", "return", "--metrics", "loss")
    assert (command.runs, command.metrics) == (("run",), ("return", "loss"))
    options = read(["--wrappers", "TimeLimit(3)", "--drop-keys=a", "--wrappers", "ClipAction", "--drop_keys", "b"])[-1]
    assert (len(options.wrappers), options.drop_keys) == (2, ("a", "b"))


def test_json_objects_are_merged():
    flags = '--extra-body={"seed": 1, "a": {"b": 1}}', "--extra-body", '{"a": {"c": 2}}'
    assert json.loads(parsed(ModelOptions, "--model=openai:m", *flags).extra_body) == {"seed": 1, "a": {"b": 1, "c": 2}}
    chosen = read(["--env-kwargs", '{"delay": 3}', "upswing/RepeatAfterMe-v0", "--env-kwargs", '{"steps": 5}'])
    assert (chosen.command.env, chosen.options.env_kwargs) == ("upswing/RepeatAfterMe-v0", {"delay": 3, "steps": 5})


def test_a_second_file_is_refused():
    assert parsed(prompts.Edits(), "--add=a.csv", "--add", "a.csv").add == "a.csv"
    with pytest.raises(ConfigError, match=r"--add takes one value, and is given both 'a\.csv' and 'b\.csv'"):
        parsed(prompts.Edits(), "--add=a.csv", "--add", "b.csv")


def test_a_later_number_overrides_and_says_so(capsys):
    assert read(["--lr", "0.5", "--lr=0.25"]).objective.lr == 0.25
    assert "--lr is given 2 times, and the last holds" in capsys.readouterr().err


def test_the_usage_calls_a_positional_argument_by_its_name(capsys):
    with pytest.raises(SystemExit):
        main(["text", "eval", "--help"])
    assert "[OPTIONS] RUN FILE" in capsys.readouterr().out


def test_a_command_whose_reader_has_left_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "upswing", "plot", "--help"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_broken_pipe_of_the_users_own_is_not_hidden(monkeypatch):
    def plot(arguments):
        raise BrokenPipeError

    monkeypatch.setattr("upswing.cli.results.plot", plot)
    with pytest.raises(BrokenPipeError):
        main(["plot"])
