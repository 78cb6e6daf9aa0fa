import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.prompts import toys
from tests.prompts.server import completion, failure, prompt_of
from tests.prompts.toys import write
from upswing.cli import main
from upswing.prompts import Example
from upswing.prompts.commands.reward_flags import with_defaults
from upswing.prompts.options import ModelOptions

QUICK = ["--rounds=4", "--updates=2", "--episodes=24", "--fixed-calls=30", "--seed=0", "--run-dir=run"]
TRAIN = ["prompts", "train", "--pool=pool.jsonl", "--train=train.jsonl", *QUICK]


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.slow
def test_end_to_end_with_a_real_model_and_encoder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    things = {"animal": ["dog", "horse", "sheep", "tiger"], "fruit": ["apple", "pear", "mango", "plum"]}
    for name, part in {"pool": slice(1), "train": slice(1, 3), "test": slice(3, 4)}.items():
        write(name, [Example(f"I like this {word}", label) for label in things for word in things[label][part]])
    assert main([*TRAIN, "--test=test.jsonl", "--model=hf:distilbert/distilgpt2", "--json"]) == 0
    result = last_json(capsys)
    assert result["scores"]["test"]["learnt"]["mean"] == 1
    assert main(["prompts", "select", "run", "A ripe banana"]) == 0
    assert capsys.readouterr().out == "Input: I like this apple\nOutput: fruit\n"


def test_a_run_with_nothing_held_out_still_ends_with_its_table(toy_files, capsys):
    assert main([*TRAIN, "--model=tests.prompts.toys:copying_model", r"--template=Q {input}\nOutput: {output}"]) == 0
    output = capsys.readouterr()
    assert "5 of the 24 questions are held out" in output.err
    for method in ("zero-shot", "random", "best fixed set", "nearest neighbour", "learnt"):
        assert f"\n{method}  " in output.out
    assert main(["prompts", "select", "run", "bee {x}", "--candidates", "1", "2", "--json"]) == 0
    assert last_json(capsys)["prompt"] == "Q bee pool 1\nOutput: bee\n\nQ bee {x}\nOutput:"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
@pytest.mark.parametrize("again", ["resume", "any run", "same command"])
def test_a_run_that_ran_out_of_quota_goes_on_without_paying_twice(toy_files, server, capsys, tmp_path, again):
    def answer(request):
        return completion(toys.copying_model(prompt_of(request)))

    command = [*TRAIN, "--dev=dev.jsonl", "--model=openai:m", f"--base-url={server.url}", "--max-calls=90"]
    server.script, server.reply = [answer] * 20, failure(429, code="insufficient_quota")
    assert main(command) == 2
    assert "upswing prompts resume run" in capsys.readouterr().err
    del server.requests[20:]
    server.reply = answer
    if again == "any run":
        assert main(["resume", "run", "--timeout=500"]) == 0
    else:
        assert main(["prompts", "resume", "run"] if again == "resume" else command) == 0
    prompts = list(map(prompt_of, server.requests))
    assert len(set(prompts)) == len(prompts) <= 90
    assert f"after {len(prompts)} distinct calls" in capsys.readouterr().out
    assert not any(b"sk-made-up" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert main(command) == 2


@pytest.mark.slow
def test_a_run_imports_no_module_that_it_names(toy_files, tmp_path, capsys):
    (tmp_path / "my_model.py").write_text(
        "from pathlib import Path\n"
        "def answer(prompt):\n"
        "    if 'dev' in prompt and Path('stop').exists():\n"
        "        raise KeyboardInterrupt\n"
        "    return 'ant'\n"
    )
    (tmp_path / "stop").touch()
    assert main([*TRAIN, "--dev=dev.jsonl", "--model=my_model:answer"]) == 130
    (tmp_path / "stop").unlink()
    del sys.modules["my_model"]
    assert main(["prompts", "select", "run", "ant"]) == 0
    assert main(["prompts", "resume", "run"]) == 2
    assert "upswing prompts resume run --model my_model:answer" in capsys.readouterr().err
    assert "my_model" not in sys.modules
    assert main(["prompts", "resume", "run", "--model=my_model:answer"]) == 0
    del sys.modules["my_model"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=gpt2"], "--model takes hf:NAME, openai:NAME or MODULE:CALLABLE"),
        (["--model=no_such_module:f"], "cannot be imported"),
        (["--model=json:nothing"], "no callable named 'nothing'"),
        (["--scorer=fuzzy"], "--scorer takes auto"),
        (["--shots=9"], "the pool has only 6"),
        (["--context=70"], "No call was made"),
        (["--dev=missing.csv"], "Cannot read missing.csv"),
        (["--candidates-column=allowed"], "nothing in a column named 'allowed'"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_run(toy_files, tmp_path, capsys, flags, message):
    assert main([*TRAIN, "--model=tests.prompts.toys:copying_model", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("outputs", "scorer"),
    [("1 2.5 1", "numeric"), ("yes no no yes", "labels"), ("Rome Oslo Rome Bern", "exact")],
)
def test_the_scorer_is_chosen_from_the_outputs(outputs, scorer):
    assert (
        with_defaults(
            ModelOptions(model="hf:m"), [Example(str(n), each) for n, each in enumerate(outputs.split())]
        ).scorer
        == scorer
    )


def test_help_does_not_import_torch():
    code = (
        "import sys, contextlib; from upswing.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['prompts', 'train', '--help'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--pool" in result.stdout


COPYING = "--model=tests.prompts.toys:copying_model"


def test_a_dry_run_shows_a_prompt_and_the_bill_and_needs_no_key(toy_files, server, monkeypatch, capsys):
    monkeypatch.delenv("OPENAI_API_KEY")
    Path("rules.txt").write_text("One word.\nNo more.\n")
    flags = ["--instruction-file=rules.txt", r"--system=a\nb", "--input-price=1", "--output-price=2", "--max-calls=90"]
    assert main([*TRAIN, "--model=openai:m", *flags, "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("--- system ---\na\\nb\n--- user ---\nOne word.\nNo more.\n\nInput: ")
    assert re.search(r"Calls: 90 at most.*\n.*\nTokens: about [\d,]+ input, and 5,760 output.*\nCost: ", out)
    assert not server.requests
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_a_chat_with_fields_and_json_is_sent_as_select_prints_it(toy_files, server, capsys):
    for name in ("pool", "train"):
        rows = [{"title": e.input, "body": f"{e.input} and more", "output": [e.output]} for e in toys.examples(name, 9)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    server.reply = lambda request: completion(f"```json\n{request['messages'][-2]['content']}\n```")
    flags = ["--fields", "title", "body", "--chat", "--system=Tag it.", '--extra-body={"seed": 3}', "--json"]
    assert main([*TRAIN, "--model=openai:m", *flags]) == 0
    assert last_json(capsys)["scores"]["test"]["nearest"]["mean"] == 1
    fields = json.dumps({"title": "bee train 1", "body": "bee train 1 and more"})
    assert main(["prompts", "select", "run", "--fields", fields, "--messages"]) == 0
    messages = last_json(capsys)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert [message["content"] for message in messages[2:]] == [
        '["bee"]',
        "Title: bee train 1\nBody: bee train 1 and more",
    ]
    assert {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 512, "seed": 3} in server.requests


@pytest.mark.slow
def test_a_finished_run_is_evaluated_edited_and_given_more_calls(toy_files, server, capsys):
    assert main([*TRAIN, COPYING, "--train-calls=40"]) == 0
    write("new", toys.TEST)
    server.reply = completion("ant")
    assert main(["prompts", "eval", "run", "--test=new.jsonl", "--model=openai:other", "--json"]) == 0
    result = last_json(capsys)
    assert (result["scores"]["test"]["learnt"]["mean"], result["calls"]) == (1 / 3, len(server.requests))
    write("more", [Example("cat new", "cat")])
    assert main(["prompts", "pool", "run", "--add=more.jsonl", "--remove", "2", "5"]) == 0
    assert main(["prompts", "resume", "run", COPYING, "--train-calls=60", "--json"]) == 0
    assert last_json(capsys)["train_calls"]["learnt"] == 60
    Path("asked.csv").write_text("question\ncat one\nbee two\n")
    assert main(["prompts", "select", "run", "--file=asked.csv"]) == 0
    first, second = (json.loads(line)["examples"][0] for line in capsys.readouterr().out.splitlines())
    assert (first["input"], second["output"]) == ("cat new", "bee")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_the_fixed_set_is_shown_when_it_wins(toy_files, server, capsys):
    server.reply = lambda request: completion(
        prompt_of(request).split("Input: ")[-1][:3] if "bee pool 4" in prompt_of(request) else "no"
    )
    assert main([*TRAIN, "--dev=dev.jsonl", "--model=openai:m"]) == 0
    assert "Every question gets this set:\n\nInput: bee pool 4\nOutput: bee\n" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_a_run_makes_no_file_outside_itself_on_its_own_word(toy_files, server, capsys):
    server.reply = failure(429, code="insufficient_quota")
    assert main([*TRAIN, "--model=openai:m", "--cache=elsewhere/a.sqlite"]) == 2
    shutil.rmtree("elsewhere")
    server.reply = completion("ant")
    assert main(["resume", "run"]) == 0
    assert "unless you give --cache again" in capsys.readouterr().err
    assert not Path("elsewhere").exists()
