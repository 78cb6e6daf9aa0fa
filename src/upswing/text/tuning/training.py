"""One step of tuning: write, score, and update."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.lm.loading import fuse_activations
from upswing.text.training import DIVERSITY, Stopwatch, check_diversity, seeded
from upswing.text.tuning import weights
from upswing.text.tuning.objective import ClippedLoss, token_weights
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import PromptRow, encode
from upswing.text.tuning.reward_models import ClassifierScorer, DiscriminatorScorer
from upswing.text.tuning.rewards import Classifier, Discriminator, FunctionScorer, RewardInputs, Scorer, reward_name
from upswing.text.tuning.sampler import Completions, Sampler
from upswing.text.tuning.source import ModelSource, start_fingerprint

SETUP, ORDER, STEP = range(3)  # What a stream of random numbers is for.
CONSTANT_AFTER = 5  # Steps in a row with equal rewards in every group.
ROUNDING = {"bf16": 0.15, "float32": 1e-3}  # Several times what it does to a token's log-probability.


class Tuner:
    """The model, the rewards and the counters of one run. `config` has every choice filled in."""

    def __init__(
        self,
        source: ModelSource,
        prompts: Sequence[PromptRow],
        rewards: Sequence[Any],
        config: Tuning,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self.config, self.prompts, self.seed, self.codec = config, prompts, seed, source.codec
        self.updates, self.alerts, self.stopwatch = 0, Alerts(), Stopwatch()
        self._first_step: dict[str, float] = {}
        self._constant_steps, self._is_updating = 0, False

        # Whatever can be refused is, before the wait for the weights.
        self._ids = encode(prompts, source.codec, source.config, chat=bool(config.chat), room=config.max_new_tokens)
        columns, scorers = list(prompts[0].columns), dict[int, Scorer]()
        with seeded(seed, SETUP):
            for index, reward in enumerate(rewards):
                if isinstance(reward, Classifier):
                    scorers[index] = ClassifierScorer(
                        reward, device, chat=bool(config.chat), conventions=source.conventions
                    )
                elif callable(reward):
                    scorers[index] = FunctionScorer(reward, columns, batched=config.batched_reward)
            self._prepare(source, device)
            embedding: Any = self._sampler.model.get_input_embeddings().weight
            self._discriminators = {
                index: DiscriminatorScorer(
                    cast(list[str], reward.real), self.codec.tokenizer, embedding, config.max_new_tokens
                )
                for index, reward in enumerate(rewards)
                if isinstance(reward, Discriminator)
            }
        scorers |= self._discriminators
        self._scorers = {name: scorers[index] for index, name in enumerate(_metric_names(rewards))}

    def _prepare(self, source: ModelSource, device: torch.device) -> None:
        config, dtype = self.config, weights.DTYPES[self.config.precision]
        model = source.load(dtype if config.lora_rank else torch.float32)
        self.fingerprint = start_fingerprint(model)
        fuse_activations(model)
        self._adapted = weights.with_adapters(model, config.lora_rank) if config.lora_rank else None
        self._optimizer = weights.MasterAdam(model.to(device), config)
        weights.cast(model, dtype)
        # A batch reads a few hundred of its rows, and a dense gradient would be as large as all of them.
        model.get_input_embeddings().sparse = device.type == "cpu"
        self._sampler = self._reference = Sampler(model, self.codec)
        if config.kl_weight and not self._adapted:
            self._reference = Sampler(copy.deepcopy(model), self.codec)

    def step(self) -> dict[str, Any]:
        """Nothing changes before every reward has answered, so a faulty one loses no work."""
        config, chosen = self.config, self._next_prompts()
        with seeded(self.seed, STEP, self.updates) as rng:
            with self.stopwatch("writing"):
                ids = [self._ids[index] for index in chosen]
                completions = self._sampler.generate(
                    ids, config.group_size, config.max_new_tokens, config.temperature, rng
                )
                prompts = [self.prompts[chosen[owner]] for owner in completions.owner.tolist()]
                batch = RewardInputs(prompts, self._sampler.texts(completions), completions.truncated.tolist())
            with self.stopwatch("rewards"):
                parts = {name: scorer(batch) for name, scorer in self._scorers.items()}
                shares = zip(config.reward_weights or [1.0] * len(parts), parts.values(), strict=True)
                rewards = torch.stack([share * part for share, part in shares]).sum(0)
            metrics = _batch_metrics(completions, batch, rewards, parts)
            with self.stopwatch("learning"):
                metrics |= self._learn(completions, rewards)
                for discriminator in self._discriminators.values():
                    metrics |= discriminator.learn(batch.texts, rng)
        self.updates, self._is_updating = self.updates + 1, False
        self._check_health(metrics, rewards)
        return metrics

    def _learn(self, completions: Completions, rewards: Tensor) -> dict[str, float]:
        config, metrics, log_ratio = self.config, {}, None
        if config.kl_weight:
            log_ratio = self._log_ratio(completions)
            metrics["kl"] = float(log_ratio.sum(0).mean())
        token_weight = token_weights(completions, rewards, log_ratio, config)
        wanted, loss = token_weight.any(0), ClippedLoss(token_weight, config.clip)
        metrics |= {"learnt_from": float(wanted.float().mean()), "lr": self._optimizer.lr}
        if not wanted.any():
            return metrics
        for _ in range(config.passes):
            self._optimizer.clear()
            self._sampler.backward(completions, wanted, loss, config.temperature, at_once=config.tokens_at_once)
            self._is_updating = True
            metrics["grad_norm"] = self._optimizer.step()
        return metrics | {"policy_loss": loss.total / config.passes, "clip_fraction": loss.clipped / loss.tokens}

    def _log_ratio(self, completions: Completions) -> Tensor:
        """Each token's log-probability `[T, N]` less that under the starting model."""
        if not self._optimizer.steps:
            return torch.zeros_like(completions.log_prob)
        config = self.config
        with self._adapted.disable_adapter() if self._adapted else nullcontext():
            start = self._reference.log_prob(completions, config.temperature, at_once=config.tokens_at_once)
        log_ratio = completions.log_prob - start
        # Writing rounds otherwise than scoring. While that could pass for the difference, both are scored alike.
        if log_ratio[completions.valid].square().mean().sqrt() < ROUNDING[config.precision]:
            return self._sampler.log_prob(completions, config.temperature, at_once=config.tokens_at_once) - start
        return log_ratio

    def _next_prompts(self) -> list[int]:
        """The step's part of an endless series of shuffles."""
        size, count = self.config.batch_size, len(self.prompts)
        first, skipped = divmod(self.updates * size, count)
        epochs = range(first, first + (skipped + size - 1) // count + 1)
        order = np.concatenate([np.random.default_rng([self.seed, ORDER, n]).permutation(count) for n in epochs])
        return order[skipped : skipped + size].tolist()

    def _check_health(self, metrics: Mapping[str, Any], rewards: Tensor) -> None:
        groups = rewards.view(-1, self.config.group_size)
        self._constant_steps = self._constant_steps + 1 if (groups == groups[:, :1]).all() else 0
        if self._constant_steps >= min(CONSTANT_AFTER, self.config.steps):
            self.alerts.warn(
                "constant-reward",
                f"For {self._constant_steps} steps up to step {self.updates:,}, the reward was constant: all "
                f"completions of a prompt got the same, such as {float(rewards[0]):.4g} for {metrics['sample']!r}. "
                "Unless there is nothing left to learn, give partial credit, or raise group_size or temperature.",
            )
        self._first_step = self._first_step or {name: metrics[name] for name in DIVERSITY}
        advice = "Raise kl_weight, or lower lr or steps. If each prompt has one right answer, this is as it should be."
        check_diversity(self.alerts, f"step {self.updates:,}", metrics, self._first_step, advice)

    def finished_model(self) -> Any:
        """A plain transformers model in float32, with any adapters merged in. No step can follow."""
        self._optimizer.restore_masters()
        model = self._sampler.model
        model.get_input_embeddings().sparse = False
        weights.cast(model, torch.float32)
        return self._adapted.merge_and_unload().requires_grad_() if self._adapted else model

    def can_save_after(self, error: BaseException) -> bool:
        return not self._is_updating

    def state(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "adam": self._optimizer.state(),
            "adversaries": [discriminator.state() for discriminator in self._discriminators.values()],
            "first_step": self._first_step,
            "constant_steps": self._constant_steps,
            "findings": [dataclasses.asdict(finding) for finding in self.alerts.findings],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state(state["adam"])
        for discriminator, saved in zip(self._discriminators.values(), state["adversaries"], strict=True):
            discriminator.load_state(saved)
        self.updates, self._first_step = state["updates"], state["first_step"]
        self._constant_steps = state["constant_steps"]
        self.alerts.findings = [Finding(**finding) for finding in state["findings"]]


def _metric_names(rewards: Sequence[Any]) -> list[str]:
    """Namesakes are told apart by their place."""
    names = [reward_name(reward).strip("<>") for reward in rewards]
    return [
        f"reward/{name}_{place}" if names.count(name) > 1 else f"reward/{name}"
        for place, name in enumerate(names, start=1)
    ]


def _batch_metrics(
    completions: Completions, batch: RewardInputs, rewards: Tensor, parts: Mapping[str, Tensor]
) -> dict[str, Any]:
    prompt = batch.prompts[0].content
    each_reward = {name: float(part.mean()) for name, part in parts.items()} if len(parts) > 1 else {}
    return {
        "reward": float(rewards.mean()),
        **each_reward,
        "length": float(completions.valid.sum(0).float().mean()),
        "truncated": float(completions.truncated.float().mean()),
        "entropy": -float(completions.log_prob[completions.valid].mean()),
        "distinct": len(set(batch.texts)) / len(batch.texts),
        "prompt": (prompt if isinstance(prompt, str) else str(prompt[-1]["content"]))[-200:],
        "sample": batch.texts[0],
    }
