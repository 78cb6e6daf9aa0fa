"""Self-play on one core, judged from outside: by random play, a search, exact exploitability, or an early self.

python benchmarks/games.py [--only tictactoe kuhn leduc connect-four tag parts] [--seeds 0 1 2] [--chart FILE]
"""

import argparse
import contextlib
import dataclasses
import tempfile
import warnings
from pathlib import Path

import game_judges as judges
import numpy as np
from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.runs.plots import plot
from upswing.training.presets import preset_for

TICTACTOE, TAG = "pettingzoo.classic.tictactoe_v3:env", "mpe2.simple_tag_v4:parallel_env"
CONNECT_FOUR, LEDUC = "upswing/ConnectFour-v0", "upswing/LeducPoker-v0"
SIDES = {"predators": ["adversary_0", "adversary_1", "adversary_2"], "prey": ["agent_0"]}
TAG_PPO = up.PPO(lr=2e-3, gamma=0.9, lam=0.8, epochs=4, entropy_weight=0.01)
PARTS_STEPS = 1_500_000


def train(env, steps, seed, objective=None, **options):
    """The agent, and the cells of its row that say what it cost."""
    trainer = up.Trainer(env, objective, seed=seed, progress=False, **options)
    seconds = cpu_seconds(lambda: trainer.train(steps))
    return trainer.agent(), (seed, f"{steps:,}", round(seconds))


def against_random(agent, env, games):
    return np.array(up.evaluate(agent, env, episodes=games, opponent="random", greedy=True).returns)


def against_search(agent, games):
    """The share of the points that its most likely moves take from the 4-ply search."""

    def greedy(obs, player):
        return np.eye(judges.COLUMNS)[agent.act(obs, player=player, greedy=True)]

    return (1 + judges.connect_four_results(greedy, judges.search(4), games).mean()) / 2


def exploitability(agent, game):
    return f"{judges.exploitability(game, lambda obs, player: agent.probabilities(obs, player=player)):.4f}"


def tictactoe(seeds):
    for seed in seeds:
        agent, cost = train(TICTACTOE, 500_000, seed)
        print_row("tictactoe_v3", *cost, f"loses {np.mean(against_random(agent, TICTACTOE, 2000) < 0):.2%}")


def kuhn(seeds):
    for seed in seeds:
        agent, cost = train(judges.kuhn_poker(), 3_000_000, seed)
        print_row("Kuhn poker", *cost, exploitability(agent, "kuhn_poker"))


def leduc(seeds):
    for seed in seeds:
        agent, cost = train(LEDUC, preset_for(LEDUC).steps, seed)
        print_row("Leduc poker", *cost, exploitability(agent, "leduc_poker"))


def connect_four(seeds):
    for seed in seeds:
        agent, cost = train(CONNECT_FOUR, preset_for(CONNECT_FOUR).steps, seed)
        wins, points = np.mean(against_random(agent, CONNECT_FOUR, 4000) > 0), against_search(agent, 1000)
        print_row("Connect Four", *cost, f"wins {wins:.1%} against random; {points:.1%} of the points from the search")


def tag(seeds, steps=200_000):
    """Each side's return against the early other side: as it was then, after a tenth of the steps, and as it ends."""
    for seed in seeds:
        objective = dataclasses.replace(TAG_PPO, anneal_steps=steps)
        trainer = up.Trainer(TAG, objective, policies=SIDES, rollout_steps=50, seed=seed, progress=False)
        seconds, early = cpu_seconds(lambda t=trainer: t.train(steps // 10)), trainer.agent()
        seconds += cpu_seconds(lambda t=trainer: t.train(steps))
        then, now = (
            up.evaluate(agent, TAG, episodes=200, opponent=early, greedy=True).by_agent
            for agent in (early, trainer.agent())
        )
        gains = (f"{side} {then[names[0]]:.1f} to {now[names[0]]:.1f}" for side, names in SIDES.items())
        print_row("simple_tag", seed, f"{steps:,}", round(seconds), ", ".join(gains))


def parts(seeds, chart):
    """What the league and UPGO add on Connect Four: each arm's points from the search, and from the same without."""
    ppo = preset_for(CONNECT_FOUR).objective
    shared = ("lr", "gamma", "lam", "minibatches", "entropy_weight", "entropy_schedule", "anneal_to")
    impala = up.IMPALA(**{name: getattr(ppo, name) for name in shared})
    pairs = {
        ("PPO", "PPO with a league"): ((ppo, None), (ppo, up.League())),
        ("IMPALA", "IMPALA with UPGO"): ((impala, None), (dataclasses.replace(impala, upgo_weight=1), None)),
    }
    with tempfile.TemporaryDirectory() as folder:
        for names, arms in pairs.items():
            for seed in seeds:
                plain = None
                for name, (objective, league) in zip(names, arms, strict=True):
                    run = league and Path(folder, "league", f"seed-{seed}")
                    agent, cost = train(CONNECT_FOUR, PARTS_STEPS, seed, objective, league=league, run_dir=run)
                    result = f"{against_search(agent, 400):.1%} of the points from the search"
                    if plain:
                        played = up.evaluate(agent, CONNECT_FOUR, episodes=2000, greedy=False, opponent=plain)
                        result += f", {(1 + played.mean) / 2:.1%} from {names[0]}"
                    print_row(name, *cost, result)
                    plain = agent
        if chart:
            chart = chart.resolve()
            with contextlib.chdir(folder):
                plot(["league"], chart, metrics=["rating", "league_worst_score"])


def main():
    games = {"tictactoe": tictactoe, "kuhn": kuhn, "leduc": leduc, "connect-four": connect_four, "tag": tag}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*games, "parts"], default=[*games, "parts"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--chart", type=Path, help="draw the league's ratings in this file")
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)

    print_head("Game", "Seed", "Steps", "CPU s", "Result")
    for name in options.only:
        if name in games:
            games[name](options.seeds)
        else:
            parts(options.seeds, options.chart)


if __name__ == "__main__":
    main()
