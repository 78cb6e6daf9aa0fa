"""Plans, tokens and caps on cost."""

from dataclasses import replace

import pytest

from tests.prompts.server import completion, prompt_of
from tests.prompts.toys import (
    BRIEF,
    DEV,
    POOL,
    TRAIN,
    copying_model,
    encoder,
    next_kind,
    quick_fit,
    resume_quietly,
)
from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.prompts import CostError, Endpoint, ModelReward, Usage, load, plan
from upswing.prompts.rewards.costs import Prices, UsageMeter
from upswing.prompts.rewards.monitor import ReplyMonitor
from upswing.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:.collapse")
PRICES = {"input_price": 1000, "output_price": 5000}  # A call of 20 and 2 tokens costs 0.03.


@pytest.fixture
def billing(server):
    server.reply = lambda request: completion(copying_model(prompt_of(request)), tokens=(20, 2))
    return server


def test_a_plan_makes_no_call_and_bounds_the_run():
    reward, options = (
        ModelReward(copying_model),
        {"dev": DEV, "learning": replace(BRIEF, train_calls=50, compare_calls=56), **PRICES},
    )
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
    assert report.questions["dev"] >= 8


@pytest.mark.slow
def test_calls_that_turn_out_dearer_stop_at_the_cap_and_resume_quietly_under_a_higher_one(billing, tmp_path):
    billing.reply = lambda request: completion(copying_model(prompt_of(request)), tokens=(1000, 0))
    reward = ModelReward(Endpoint("m"), max_tokens=4)
    with pytest.raises(CostError, match="raise max_cost"):
        quick_fit(reward, dev=DEV, learning=BRIEF, run_dir=tmp_path, max_cost=4, **PRICES)
    assert len(billing.requests) <= 4
    selector = resume_quietly(tmp_path, ModelReward(Endpoint("m"), max_tokens=4), max_cost=100)
    prompts = list(map(prompt_of, billing.requests))
    assert selector.usage.cost == len(prompts) == len(set(prompts)) <= 100


@pytest.mark.parametrize(
    ("reward", "costs", "message"),
    [
        (ModelReward(copying_model), {"max_cost": 1}, "needs input_price"),
        (ModelReward(copying_model), {"input_price": 1}, "Give both"),
        (ModelReward(copying_model), {"max_cost": 0.1, **PRICES}, "No call was made"),
        (next_kind, PRICES, "only a ModelReward counts"),
    ],
)
def test_prices_that_cannot_work_are_refused(reward, costs, message):
    with pytest.raises(ConfigError, match=message):
        quick_fit(reward, dev=DEV, **costs)


@pytest.mark.parametrize("options", [{}, {"extra_body": {"max_tokens": 200}}])
def test_a_wave_of_replies_far_dearer_than_any_before_stays_under_the_cap(server, options):
    def reply(request):
        longest = options.get("extra_body", {}).get("max_tokens", 100)
        return completion("ant", tokens=(20, 1 if len(server.requests) < 10 else longest))

    server.reply, meter = reply, UsageMeter(Prices(**PRICES, max_cost=3))
    reward = ModelReward(Endpoint("m", concurrency=16, **options), max_tokens=100)
    with pytest.raises(CostError):
        list(reward.outcomes([(question, []) for question in TRAIN], ReplyMonitor(Alerts(), meter), lambda done: None))
    assert 1.9 < meter.usage.cost <= 3


def test_requests_that_cannot_all_be_under_way_within_the_cap_take_turns(billing):
    reward, meter = ModelReward(Endpoint("m", concurrency=16), max_tokens=100), UsageMeter(Prices(**PRICES, max_cost=2))
    trials = [(question, POOL[:1]) for question in TRAIN]
    outcomes = dict(reward.outcomes(trials, ReplyMonitor(Alerts(), meter), lambda done: None))
    assert [outcomes[place].reward for place in range(24)] == [1, 0, 0] * 8
    assert meter.usage.cost == pytest.approx(24 * 0.03)
