"""Plans, tokens, caps on cost, and runs that are given more."""

from dataclasses import replace

import pytest

from tests.prompts.server import completion, prompt_of
from tests.prompts.toys import (
    BRIEF,
    DEV,
    POOL,
    QUICK,
    TRAIN,
    Counted,
    copying_model,
    encoder,
    mean_reward,
    next_kind,
    quick_fit,
)
from upswing.base.errors import ConfigError, UpswingWarning
from upswing.prompts import CostError, Endpoint, ModelReward, Usage, load, plan, resume
from upswing.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:.collapse")
PRICES = {"input_price": 1000, "output_price": 5000}  # A call of 20 and 2 tokens costs 0.03.


@pytest.fixture
def billing(server):
    server.reply = lambda request: completion(copying_model(prompt_of(request)), tokens=(20, 2))
    return server


def go_on(path, reward, **limits):
    return resume(path, reward, encoder=encoder, progress=False, **limits)


def test_a_plan_makes_no_call_and_bounds_the_run():
    reward, options = ModelReward(copying_model), {"dev": DEV, "learning": replace(BRIEF, train_calls=50), **PRICES}
    planned = plan(POOL, TRAIN, reward, **options)
    assert (reward.calls, planned.calls, planned.output_tokens) == (0, 50 + 20 + 4 * 9, 64 * 106)
    assert planned.messages[0]["content"].endswith("\n\nInput: ant train 0\nOutput:")
    usage = quick_fit(reward, **options).usage
    assert usage.requests == usage.estimated == reward.calls <= planned.calls
    assert usage.input_tokens / usage.requests == pytest.approx(planned.input_tokens / planned.calls, rel=0.1)
    assert usage.cost < planned.cost


@pytest.mark.slow
def test_the_tokens_that_a_server_counts_are_recorded_and_priced(billing, tmp_path):
    selector = quick_fit(ModelReward(Endpoint("m")), dev=DEV, learning=BRIEF, run_dir=tmp_path, **PRICES)
    count = len(billing.requests)
    assert selector.usage == Usage(count, 20 * count, 2 * count, 0, pytest.approx(0.03 * count))
    assert f"{count} requests used {20 * count:,} input" in str(load(tmp_path, encoder=encoder).report)
    line = RunFolder.open(tmp_path).metrics()[-1]
    assert (line["tokens"], line["cost"]) == (22 * line["calls"], pytest.approx(0.03 * line["calls"]))


@pytest.mark.slow
def test_a_cap_on_cost_is_kept_and_mostly_used_and_the_run_still_compares(billing):
    reward = ModelReward(Endpoint("m"), max_tokens=4)
    report = quick_fit(reward, shots=2, dev=DEV, learning=BRIEF, max_cost=4, **PRICES).report
    assert 2.5 < 0.03 * len(billing.requests) <= 4
    assert report.questions["dev"] == 9


@pytest.mark.slow
def test_calls_that_turn_out_dearer_stop_at_the_cap_and_go_on_under_a_higher_one(billing, tmp_path):
    billing.reply = lambda request: completion(copying_model(prompt_of(request)), tokens=(1000, 0))
    reward = ModelReward(Endpoint("m"), max_tokens=4)
    with pytest.raises(CostError, match="raise max_cost"):
        quick_fit(reward, dev=DEV, learning=BRIEF, run_dir=tmp_path, max_cost=4, **PRICES)
    assert len(billing.requests) <= 4
    selector = go_on(tmp_path, ModelReward(Endpoint("m"), max_tokens=4), max_cost=100)
    prompts = list(map(prompt_of, billing.requests))
    assert selector.usage.cost == len(prompts) == len(set(prompts)) <= 100


@pytest.mark.parametrize(
    ("reward", "money", "message"),
    [
        (ModelReward(copying_model), {"max_cost": 1}, "needs input_price"),
        (ModelReward(copying_model), {"input_price": 1}, "Give both"),
        (ModelReward(copying_model), {"max_cost": 0.1, **PRICES}, "No call was made"),
        (next_kind, PRICES, "only a ModelReward counts"),
    ],
)
def test_prices_that_cannot_work_are_refused(reward, money, message):
    with pytest.raises(ConfigError, match=message):
        quick_fit(reward, dev=DEV, **money)


@pytest.mark.slow
def test_a_finished_run_learns_on_with_more_calls_and_repeats_none(tmp_path):
    reward = Counted(next_kind)
    with pytest.warns(UpswingWarning, match="constant-reward"):
        short = quick_fit(reward, dev=DEV, learning=replace(QUICK, train_calls=1), run_dir=tmp_path)
    longer = go_on(tmp_path, reward, train_calls=100)
    assert mean_reward(short, next_kind) < mean_reward(longer, next_kind) == 1
    assert len(set(reward.calls)) == len(reward.calls)
    assert (longer.report.train_calls["learnt"], longer.findings) == (100, [])
    assert [line["round"] for line in RunFolder.open(tmp_path).metrics()] == list(range(1, 25))
    assert go_on(tmp_path, Counted(next_kind, 0), train_calls=100).report == longer.report
    with pytest.raises(ConfigError, match=r"was 100\. Give a higher one"):
        go_on(tmp_path, reward, train_calls=50)


@pytest.mark.slow
def test_a_higher_cap_counts_every_call_from_the_run_s_start(tmp_path):
    reward = Counted(next_kind)
    quick_fit(reward, shots=2, dev=DEV, learning=BRIEF, max_calls=80, run_dir=tmp_path)
    go_on(tmp_path, reward, max_calls=200)
    assert 140 < len(set(reward.calls)) == len(reward.calls) <= 200


@pytest.mark.slow
def test_a_run_that_is_stopped_while_it_learns_on_keeps_its_selector(tmp_path):
    before = quick_fit(next_kind, dev=DEV, learning=replace(BRIEF, train_calls=60), run_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        go_on(tmp_path, Counted(next_kind, 3), train_calls=120)
    with pytest.warns(UpswingWarning, match="its selector from before"):
        assert load(tmp_path, encoder=encoder).report == before.report
    assert go_on(tmp_path, next_kind).report.train_calls["learnt"] > 60
