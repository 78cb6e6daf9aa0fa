"""One step of tuning: on a batch of labelled rows while those last, and then write, score, and update."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, DataError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.lm.loading import fuse_activations
from upswing.text.training import Stopwatch, seeded
from upswing.text.tuning import defaults, weights
from upswing.text.tuning.episodes import Env, Episodes, Player
from upswing.text.tuning.evaluation import DevSet, Evaluation, as_text, best_of
from upswing.text.tuning.health import HealthCheck
from upswing.text.tuning.labels import LabelledReplies
from upswing.text.tuning.objective import ClippedLoss, token_weights, turn_returns
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import Row
from upswing.text.tuning.sampler import Completions, Sampler
from upswing.text.tuning.scoring import RewardSum
from upswing.text.tuning.source import ModelSource

SETUP, ORDER, STEP, LABEL_ORDER = range(4)  # What a stream of random numbers is for.
ROUNDING = {"bf16": 0.15, "float32": 1e-3}  # Several times what it does to a token's log-probability.
WARM_UP = 4  # Steps on labelled rows until their learning rate is highest. From there it falls as a square root.


class Task(NamedTuple):
    """What a model is tuned on, and judged on."""

    rows: Sequence[Row]
    dev: Sequence[Row]
    rewards: Sequence[Any]
    env: Any


class Tuner:
    """The model, the task and the counters of one run. Its own `config` has every choice filled in."""

    def __init__(self, source: ModelSource, task: Task, config: Tuning, *, seed: int, device: torch.device) -> None:
        self.source, self.rows, self.seed = source, task.rows, seed
        self.updates, self.alerts, self.stopwatch, self._is_updating = 0, Alerts(), Stopwatch(), False
        self.is_rewarded, columns = bool(task.rewards) or task.env is not None, list(task.rows[0].columns)

        # Whatever can be refused is, before the wait for the weights.
        self.env = None if task.env is None else Env(task.env, columns)
        tools = self.env.tools if self.env else None
        encoder = PromptEncoder(source.codec, source.config, chat=bool(config.chat), tools=tools)
        learns_labels = not self.is_rewarded or config.epochs != 0
        self.labels = LabelledReplies(task.rows if learns_labels else [], encoder, config.awr_beta)
        if not self.is_rewarded:
            _require_labels(task.rows)
        config = defaults.filled(config, source.config, device, labelled=len(self.labels), is_rewarded=self.is_rewarded)
        with seeded(seed, SETUP):
            self._scorer = RewardSum(task.rewards, columns, config, device, source.conventions)
            dev = Evaluation(task.dev, encoder, self._scorer, self.env, config.awr_beta) if task.dev else None
            asked = [*(task.rows if self.is_rewarded else ()), *(dev.rows if dev else ())]
            prompts = encoder.prompts(asked, config.max_new_tokens or self.labels.longest or defaults.SHORTEST)
            self._prepare(config, device)
            room = encoder.room_after(max(prompts, key=len, default=()))
            length = config.max_new_tokens or defaults.length(self.labels.longest, self._sampler, prompts, room, config)
            self.config = config = dataclasses.replace(config, max_new_tokens=length)
            self._scorer.attach(source.codec.tokenizer, self._sampler.model.get_input_embeddings().weight, length)

        self._epoch = math.ceil(len(self.labels) / config.batch_size)
        self.label_steps = config.steps or 0
        if self.is_rewarded:
            self.label_steps = math.ceil((config.epochs or 0) * len(self.labels) / config.batch_size)
        self.total = self.label_steps + (config.steps or 0) * self.is_rewarded
        self._player, self.dev = Player(self._sampler, encoder, config, self.env), DevSet(dev)
        self._health = HealthCheck(self.alerts, can_be_gamed=not all(map(callable, task.rewards)))
        self._reference = self._new_reference() if not self.label_steps else None

    def _prepare(self, config: Tuning, device: torch.device) -> None:
        dtype, rank = weights.DTYPES[config.precision], config.lora_rank
        model, _, self.fingerprint = self.source.load(dtype if rank else torch.float32, rank)
        fuse_activations(model)
        self._optimizer = weights.MasterAdam(model.to(device), config)
        weights.cast(model, dtype)
        # A batch reads a few hundred of its rows, and a dense gradient would be as large as all of them.
        model.get_input_embeddings().sparse = device.type == "cpu"
        self._sampler = Sampler(model, self.source.codec)

    def step(self) -> dict[str, Any]:
        """Nothing changes before every reward has answered, so a faulty one loses no work."""
        self._evaluate_if_due()
        metrics = self._label_step() if self.updates < self.label_steps else self._reward_step()
        self.updates, self._is_updating = self.updates + 1, False
        return metrics | {f"dev/{name}": value for name, value in self._evaluate_if_due().items()}

    def evaluate(self) -> dict[str, float]:
        """The figures on dev. There are none if it has no rows, or these weights have been judged."""
        if not self.dev.has_yet_to_judge(self.updates):
            return {}
        with self.stopwatch("evaluating"):
            figures = self.dev.judge(self.updates, self._sampler, self.config, self._optimizer.masters())
        if self.updates == self.total > 0 == best_of(self.dev.history)["updates"]:
            self.alerts.warn(
                "no-gain",
                f"No step did as well on dev as the starting model, which is kept: {as_text(self.dev.history[0])}, "
                f"against {as_text(figures)} at the end. Check that dev is like the other rows, or lower lr.",
            )
        return figures

    def _evaluate_if_due(self) -> dict[str, float]:
        """The start is judged too, and the end of each phase."""
        since, period = self.updates, self.config.eval_every or 1
        if self.is_rewarded and self.updates < self.label_steps:
            period = max(self._epoch, math.ceil(self.label_steps / defaults.EVALUATIONS))
        elif self.is_rewarded:
            since -= self.label_steps
        return self.evaluate() if since % period == 0 or self.updates == self.total else {}

    def _label_step(self) -> dict[str, Any]:
        config, done = self.config, self.updates + 1
        completions, weight = self.labels.batch(self._next_batch(LABEL_ORDER, self.updates, len(self.labels)))
        self._optimizer.lr = (config.mle_lr or 0) * min(done / WARM_UP, math.sqrt(WARM_UP / done))
        with self.stopwatch("learning"):
            loss = ClippedLoss(weight, config.clip)
            grad_norm = self._descend(completions, weight.any(0), loss, temperature=1.0)
        epoch = done * config.batch_size / len(self.labels)
        return {"nll": loss.nll, "epoch": epoch, "lr": self._optimizer.lr, "grad_norm": grad_norm}

    def _reward_step(self) -> dict[str, Any]:
        config, step = self.config, self.updates - self.label_steps
        rows = [self.rows[index] for index in self._next_batch(ORDER, step, len(self.rows))]
        with seeded(self.seed, STEP, self.updates) as rng:
            with self.stopwatch("writing"):
                episodes = self._player.play(rows, config.group_size, config.length, config.temperature, rng)
            with self.stopwatch("rewards"):
                scores = self._scorer(episodes, step)
            final, played, rewards = (
                scores.total(episodes, config.group_size),
                episodes.played,
                episodes.rewards.clone(),
            )
            rewards[played.sum(0) - 1, range(len(final))] += final.nan_to_num()
            returns = turn_returns(rewards, played, config.gamma).masked_fill(final.isnan(), torch.nan)
            completions = Completions.joined(episodes.turns)
            metrics = scores.metrics(episodes) | _batch_metrics(completions, episodes)
            with self.stopwatch("learning"):
                if step == 0 and self.label_steps:
                    self._reference = self._new_reference()
                    self._optimizer.restart()
                metrics |= self._learn(completions, returns) | self._scorer.learn(episodes.texts, rng)
        groups = returns[0].view(-1, config.group_size)
        self._health.check(step + 1, config.steps or 0, episodes, groups, scores.parts, metrics)
        return metrics

    def _learn(self, completions: Completions, returns: Tensor) -> dict[str, float]:
        config, metrics, log_ratio = self.config, {}, None
        if self._reference is not None:
            log_ratio = self._log_ratio(completions, self._reference)
            metrics["kl"] = float(log_ratio.sum()) / returns.shape[1]
        token_weight = token_weights(completions, returns, log_ratio, config)
        wanted, loss = token_weight.any(0), ClippedLoss(token_weight, config.clip)
        self._optimizer.lr = config.learning_rate
        metrics |= {"learnt_from": int(wanted.sum()) / int(completions.valid[0].sum()), "lr": self._optimizer.lr}
        if not wanted.any():
            return metrics
        for _ in range(config.passes):
            metrics["grad_norm"] = self._descend(completions, wanted, loss, config.temperature)
        return metrics | {"policy_loss": loss.total / config.passes, "clip_fraction": loss.clipped / loss.tokens}

    def _descend(self, completions: Completions, wanted: Tensor, loss: ClippedLoss, temperature: float) -> float:
        self._optimizer.clear()
        self._sampler.backward(completions, wanted, loss, temperature, at_once=self.config.tokens_at_once)
        self._is_updating = True
        return self._optimizer.step()

    def _new_reference(self) -> dict[str, Tensor] | None:
        return self._optimizer.snapshot() if self.config.kl_weight and self.is_rewarded else None

    def _log_ratio(self, completions: Completions, reference: Mapping[str, Tensor]) -> Tensor:
        """Each token's log-probability `[T, N]` less that under the `reference` weights."""
        if not self._optimizer.steps:
            return torch.zeros_like(completions.log_prob)
        config = self.config
        with self._optimizer.using(reference):
            start = self._sampler.log_prob(completions, config.temperature, at_once=config.tokens_at_once)
        log_ratio = completions.log_prob - start
        # Writing rounds otherwise than scoring. While that could pass for the difference, both are scored alike.
        if log_ratio[completions.valid].square().mean().sqrt() < ROUNDING[config.precision]:
            return self._sampler.log_prob(completions, config.temperature, at_once=config.tokens_at_once) - start
        return log_ratio

    def _next_batch(self, stream: int, step: int, count: int) -> list[int]:
        """The step's part of an endless series of shuffles of `count` rows."""
        size = self.config.batch_size
        first, skipped = divmod(step * size, count)
        epochs = range(first, first + (skipped + size - 1) // count + 1)
        order = np.concatenate([np.random.default_rng([self.seed, stream, n]).permutation(count) for n in epochs])
        return order[skipped : skipped + size].tolist()

    def release(self) -> dict[str, Tensor]:
        """The tuned weights in float32. All else that is as large as the model is let go, so no step can follow."""
        masters = self._optimizer.masters()
        del self._optimizer, self._sampler, self._player, self._reference
        return masters

    def can_save_after(self, error: BaseException) -> bool:
        return not self._is_updating

    def state(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "adam": self._optimizer.state(),
            "reference": self._reference if self.label_steps else None,  # Else it is the starting model.
            "dev": self.dev.state(),
            "adversaries": [discriminator.state() for discriminator in self._scorer.discriminators.values()],
            "findings": [dataclasses.asdict(finding) for finding in self.alerts.findings],
            **self._health.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state(state["adam"])
        for discriminator, saved in zip(self._scorer.discriminators.values(), state["adversaries"], strict=True):
            discriminator.load_state(saved)
        self.updates, self._reference = state["updates"], state.get("reference") or self._reference
        self.dev.load_state(state.get("dev", {}))
        self._health.load_state(state)
        self.alerts.findings = [Finding(**finding) for finding in state["findings"]]


def _require_labels(rows: Sequence[Row]) -> None:
    unlabelled = [row for row in rows if not row.labels()]
    if len(unlabelled) == len(rows):
        columns = (
            f" The rows have {', '.join(map(repr, rows[0].columns))} beside the prompt." if rows[0].columns else ""
        )
        raise ConfigError(
            "There is nothing to learn from. Give a reward (--reward MODULE:FUNCTION, --classifier NAME --label LABEL, "
            "--real FILE or --env MODULE:CLASS), or rows with a 'completion', or name theirs with "
            f"--output-column.{columns}"
        )
    if unlabelled:
        raise DataError(
            f"{unlabelled[0].where} has no completion, and no reward can teach it. Fill it in, or remove it."
        )


def _batch_metrics(completions: Completions, episodes: Episodes) -> dict[str, Any]:
    prompt, count = episodes.rows[0].content, len(episodes.rows)
    return {
        "length": int(completions.valid.sum()) / count,
        **({"turns": int(episodes.played.sum()) / count} if episodes.envs else {}),
        "truncated": sum(episodes.truncated) / count,
        "entropy": -float(completions.log_prob[completions.valid].mean()),
        "distinct": len(set(episodes.texts)) / count,
        "prompt": (prompt if isinstance(prompt, str) else str(prompt[-1]["content"]))[-200:],
        "sample": " → ".join(str(message["content"]) for message in episodes.messages[0]),
    }
