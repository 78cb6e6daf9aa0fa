"""Runs that go on with higher limits, or with a reward that may have changed."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from tests.prompts.server import completion, prompt_of
from tests.prompts.toys import (
    BRIEF,
    DEV,
    POOL,
    QUICK,
    Counted,
    copying_model,
    encoder,
    mean_reward,
    next_kind,
    quick_fit,
    resume_quietly,
)
from upswing.base.errors import ConfigError, UpswingWarning
from upswing.prompts import Endpoint, FunctionModel, ModelReward, Template, exact, load, resume
from upswing.prompts.models.protocol import EstimatedTokens
from upswing.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:.collapse", "ignore:.constant-reward")


@pytest.mark.slow
def test_a_finished_run_learns_on_with_more_calls_and_repeats_none(tmp_path):
    reward = Counted(next_kind)
    with pytest.warns(UpswingWarning, match="constant-reward"):
        short = quick_fit(reward, dev=DEV, learning=replace(QUICK, train_calls=1), run_dir=tmp_path)
    longer = resume_quietly(tmp_path, reward, train_calls=100)
    assert mean_reward(short, next_kind) < mean_reward(longer, next_kind) == 1
    assert len(set(reward.calls)) == len(reward.calls)
    assert (longer.report.train_calls["learnt"], longer.findings) == (100, [])
    assert [line["round"] for line in RunFolder.open(tmp_path).metrics()] == list(range(1, 25))
    assert resume_quietly(tmp_path, Counted(next_kind, 0), train_calls=100).report == longer.report
    with pytest.raises(ConfigError, match=r"was 100\. Give a higher one"):
        resume_quietly(tmp_path, reward, train_calls=50)


@pytest.mark.slow
def test_a_higher_cap_counts_every_call_from_the_run_s_start(tmp_path):
    reward = Counted(next_kind)
    quick_fit(reward, shots=2, dev=DEV, learning=BRIEF, max_calls=80, run_dir=tmp_path)
    resume_quietly(tmp_path, reward, max_calls=200)
    assert 140 < len(set(reward.calls)) == len(reward.calls) <= 200


@pytest.mark.slow
def test_a_run_that_is_stopped_while_it_learns_on_keeps_its_selector(tmp_path):
    before = quick_fit(next_kind, dev=DEV, learning=replace(BRIEF, train_calls=60), run_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        resume_quietly(tmp_path, Counted(next_kind, 3), train_calls=120)
    with pytest.warns(UpswingWarning, match="its selector from before"):
        assert load(tmp_path, encoder=encoder).report == before.report
    assert resume_quietly(tmp_path, next_kind).report.train_calls["learnt"] > 60


def crashing(answer, question):
    return 1 / 0 if question in DEV else exact(answer, question)


def test_a_run_goes_on_after_a_crash_is_fixed_but_never_mixes_two_rewards(tmp_path):
    def reward(model=copying_model, **options):
        return closing(ModelReward(FunctionModel(model, "mine"), cache=tmp_path / "a.sqlite", **options))

    with reward(scorer=crashing) as first, pytest.raises(ZeroDivisionError):
        quick_fit(first, dev=DEV, learning=BRIEF, run_dir=tmp_path / "run")
    for changes, message in [
        ({"template": Template(instruction="Hi")}, "Give that template"),
        ({"scorer": lambda answer, question: 1 - exact(answer, question)}, "gives other rewards"),
        ({"model": lambda prompt: POOL[0].output}, "gives other rewards"),
    ]:
        with reward(**changes) as other, pytest.raises(ConfigError, match=message):
            resume(tmp_path / "run", other, encoder=encoder, progress=False)
        assert other.calls <= 8
    with reward() as fixed:
        selector = resume(tmp_path / "run", fixed, encoder=encoder, progress=False)
    assert (selector.report.scores["dev"]["nearest"].mean, fixed.calls) == (1, 0)


def test_another_model_of_the_same_endpoint_is_refused(server, tmp_path):
    server.reply = lambda request: completion(copying_model(prompt_of(request)))
    quick_fit(ModelReward(Endpoint("m")), learning=replace(BRIEF, train_calls=10), max_calls=20, run_dir=tmp_path)
    server.reply = completion("no idea")
    with pytest.raises(ConfigError, match="gives other rewards"):
        resume_quietly(tmp_path, ModelReward(Endpoint("other")), max_calls=40)


class Local(EstimatedTokens):
    """Stands in for a local model, whose identity tells whether it has conventions for its tokens."""

    def __init__(self, answer, **conventions):
        super().__init__(None)
        self.answer, self.identity = answer, {"local": "m", **conventions}

    def answers(self, prompts, decoding):
        return enumerate(self.answer(prompt.text) for prompt in prompts)


@pytest.mark.parametrize("conventions", [{}, {"conventions": "a digest"}])
def test_a_run_from_before_its_model_s_tokens_changed_resumes_and_compares_on_new_answers_alone(tmp_path, conventions):
    quick_fit(ModelReward(Local(lambda prompt: "no idea")), dev=DEV, learning=BRIEF, run_dir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "selector-000001")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["reward_code"]  # The first release recorded none.
    (tmp_path / "config.json").write_text(json.dumps(config))

    reward = ModelReward(Local(copying_model, **conventions))
    if conventions:
        with pytest.warns(UpswingWarning, match="held-out prompts answered so far are asked again"):
            selector = resume_quietly(tmp_path, reward)
        assert selector.report.scores["dev"]["nearest"].mean == 1
        assert "earlier-tokens" in [finding.code for finding in selector.findings]
        assert RunFolder.open(tmp_path).config["reward_code"] == reward.fingerprint()
    else:
        assert resume_quietly(tmp_path, reward).report.scores["dev"]["nearest"].mean == reward.calls == 0
