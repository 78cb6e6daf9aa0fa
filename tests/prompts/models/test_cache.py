"""A model whose code is edited after its answers were kept."""

import os
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from tests.prompts.toys import BRIEF, TRAIN, copying_model, quick_fit
from upswing.prompts import FunctionModel, ModelReward, Template
from upswing.prompts.models.cache import AnswerCache, request_key
from upswing.prompts.models.protocol import Decoding

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")

# Each defines `model`, which answers WORD and keeps some state.
MODELS = {
    "constant": "def model(prompt): return 'WORD'",
    "default": "def model(prompt, seen=[], *, word='WORD'): seen.append(prompt); return word",
    "global": "word, count = 'WORD', 0\ndef model(prompt):\n    global count\n    count += 1\n    return word",
    "closure": """
        def make(table):
            calls, count = [], 0
            def model(prompt):
                nonlocal count
                count += 1
                calls.append(prompt)
                return table['word'] if prompt not in {'a', 'b', 'c'} else ''
            return model
        model = make({'word': 'WORD', 'others': {'x', 'y', 'z'}})
    """,
    "one dict": "state = {'n': 0, 'word': 'WORD'}\ndef model(prompt): state['n'] += 1; return state['word']",
    "helper": """
        import functools
        @functools.cache
        def helper(depth): return helper(depth - 1) if depth else 'WORD'
        memo = {}
        def model(prompt):
            memo[prompt] = [helper(2) for _ in 'a'][0]
            return memo[prompt]
    """,
    "a request that is filled in": """
        word, settings, calls = 'WORD'[0], {'rest': 'WORD'[1:]}, [0]
        def model(prompt):
            calls[0] += 1
            request = {}
            request['word'], request['rest'] = word, settings['rest']
            return request['word'] + request['rest']
    """,
    "function's attribute": "def model(prompt): model.n += 1; return model.word\nmodel.n, model.word = 0, 'WORD'",
    "partial": "import functools\nmodel = functools.partial(lambda word, prompt: word, 'WORD')",
    "attribute": """
        import time
        class Model:
            def __init__(self, word): self.word, self.calls, self.seen, self.made = word, 0, [], time.time()
            def ask(self, prompt):
                self.calls += 1
                self.seen.append(prompt)
                return self.word
        model = Model('WORD').ask
    """,
    "inherited method": """
        class Base:
            @property
            def word(self): return 'WORD'
        class Model(Base):
            def __call__(self, prompt): return self.word
        model = Model()
    """,
    "settings": "import argparse\nflags = argparse.Namespace(word='WORD')\nasync def model(prompt): return flags.word",
    "pattern": "import re\nfind = re.compile('WORD').search\ndef model(prompt): return find('ant bee')[0]",
    "weights": """
        import torch
        network = torch.nn.Linear(1, 1, bias=False)
        network.weight.data.fill_(['ant', 'bee'].index('WORD'))
        def model(prompt): return ['ant', 'bee'][int(network(torch.ones(1)).item())]
    """,
}


def defined(source, word, above=""):
    names = {"__name__": "__main__"}
    exec(above + textwrap.dedent(source).replace("WORD", word), names)
    return names["model"]


def ask(model, cache):
    with closing(ModelReward(FunctionModel(model, "mine"), cache=cache)) as reward:
        return reward(TRAIN[0], []), reward.calls


@pytest.mark.parametrize("source", MODELS.values(), ids=MODELS)
def test_an_edited_function_gives_new_answers_and_an_unchanged_one_keeps_its_own(tmp_path, source):
    broken, fixed, cache = defined(source, "bee"), defined(source, "ant"), tmp_path / "a.sqlite"
    moved = defined(source, "ant", above="# A comment.\nunused = 1\n")
    assert [ask(model, cache) for model in (broken, broken, fixed, fixed, moved)] == [
        (0, 1),
        (0, 0),
        (1, 1),
        (1, 0),
        (1, 0),
    ]


@pytest.mark.parametrize(
    "source",
    [
        "import own\ndef model(prompt): return own.word()",
        "def model(prompt):\n    from own import word\n    return word()",
    ],
)
def test_a_helper_in_another_file_counts(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    results = []
    for word, unused in [("bee", 1), ("ant", 1), ("ant", 2)]:
        (tmp_path / "own.py").write_text(f"def word(): return {word!r}\ndef unused(): return {unused}")
        results.append(ask(defined(source, ""), tmp_path / "a.sqlite"))
        del sys.modules["own"]
    assert results == [(0, 1), (1, 1), (1, 0)]


@pytest.mark.slow
def test_another_process_finds_the_answers(tmp_path):
    assert ask(copying_model, tmp_path / "a.sqlite")[1] == 1  # So the others are told apart by their code alone.
    assert {ask(defined(source, "ant"), tmp_path / "a.sqlite") for source in MODELS.values()} == {(1, 1)}
    code = f"from {__name__} import *; print({{ask(defined(s, 'ant'), sys.argv[1]) for s in MODELS.values()}})"
    command, environment = [sys.executable, "-c", code, tmp_path / "a.sqlite"], os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout == "{(1.0, 0)}\n"


def test_answers_that_were_kept_by_name_alone_belong_to_the_first_code_with_that_name(tmp_path):
    with closing(AnswerCache(tmp_path / "a.sqlite")) as cache:
        key = request_key({"function": "mine"}, Decoding(64, "\n\n"), Template().render(TRAIN[0], []))
        cache.put(key, "bee")
    models = [defined(MODELS["constant"], word) for word in ("bee", "ant")]
    assert [ask(model, tmp_path / "a.sqlite") for model in models] == [(0, 0), (1, 1)]


def test_a_reward_that_is_used_again_sees_what_was_edited():
    words = ["bee"]
    reward = ModelReward(lambda prompt: words[0])
    selector, scores = quick_fit(reward, learning=BRIEF), []
    for words[0] in ("bee", "ant"):
        scores.append(selector.evaluate(TRAIN[:1], reward, progress=False).scores["test"]["learnt"].mean)
    assert scores == [0, 1]
