"""Another's run folder, opened with a key in the environment."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.prompts.commands.test_actions import TRAIN
from tests.prompts.server import Server, completion, failure
from upswing.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
SMALL = [*TRAIN, "--model=openai:m", "--rounds=1", "--max-calls=24", "--retries=0"]
REOPENINGS = [["prompts", "resume", "run"], ["prompts", "eval", "run", "--max-calls=10"]]


@pytest.fixture
def theirs(toy_files, server):
    """The endpoint of the run, which stopped in its comparison. The environment names `server`."""
    with Server() as other:
        other.reply = lambda request: failure(404) if Path("run/metrics.jsonl").exists() else completion("ant")
        assert main([*SMALL, f"--base-url={other.url}"]) == 2
        other.reply = completion("ant")
        other.keys.clear()
        yield other


def edit(**changes):
    config = json.loads(Path("run/config.json").read_text())
    config["notes"]["asking"] |= changes
    Path("run/config.json").write_text(json.dumps(config))


def test_the_key_goes_nowhere_on_a_run_s_word(capsys, theirs, server, monkeypatch):
    assert f"upswing prompts resume run --base-url {theirs.url}" in capsys.readouterr().err
    commands = [*REOPENINGS, ["resume", "run"], [*REOPENINGS[1], "--model=openai:other"]]
    for _ in ("with another endpoint in the environment", "with none"):
        for command in commands:
            assert main(command) == 2
            assert f"--base-url {theirs.url} to upswing prompts" in capsys.readouterr().err
        monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert main([*REOPENINGS[1], "--dry-run"]) == 0
    assert not theirs.keys and not server.keys


@pytest.mark.parametrize("command", REOPENINGS)
def test_it_goes_where_the_user_says(theirs, server, monkeypatch, command):
    shutil.copytree("run", "copy")
    assert main([*command, f"--base-url={server.url}"]) == 0
    assert server.keys and not theirs.keys
    monkeypatch.setenv("OPENAI_BASE_URL", theirs.url + "/")
    assert main([word.replace("run", "copy") for word in command]) == 0
    assert set(theirs.keys) == {"Bearer sk-made-up-for-tests"}


def test_with_no_secret_a_server_on_this_machine_needs_no_naming(theirs, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    assert main(["resume", "run"]) == 0
    assert set(theirs.keys) == {"Bearer none"}


def test_saved_options_name_no_address_and_no_message_quotes_a_login(theirs, server, capsys):
    edit(base_url=server.url, extra_body=json.dumps({"api_base": theirs.url}))
    assert main(REOPENINGS[0]) == 2
    assert "--extra-body" in capsys.readouterr().err.splitlines()[-1]
    edit(base_url=theirs.url.replace("//", "//me:hidden@"), extra_body=None)
    assert main(REOPENINGS[0]) == 2
    assert "hidden" not in capsys.readouterr().err
    assert not theirs.keys and not server.keys


def test_a_credential_among_the_options_is_not_saved_and_is_given_again(toy_files, server, capsys):
    body = '--extra-body={"seed": 1, "auth": {"api_key": "hidden"}, "note": "sk-made-up-for-tests"}'
    server.reply = failure(404)
    assert main([*SMALL, body]) == main(REOPENINGS[0]) == main([*REOPENINGS[0], '--extra-body={"seed": 2}']) == 2
    server.reply = completion("ant")
    assert main([*REOPENINGS[0], body]) == 0
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    written += capsys.readouterr().err.encode()
    assert b"hidden" not in written and b"sk-made-up" not in written
    assert {request["auth"]["api_key"] for request in server.requests} == {"hidden"}
