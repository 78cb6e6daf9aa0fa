"""SeqGAN (Yu et al. 2017), one epoch or round at a time."""

import copy
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.config.text import SeqGAN
from upswing.engines.torch.optimizer import GuardedAdam
from upswing.text import health
from upswing.text.corpus import Corpus
from upswing.text.credit import advantages, generator_loss, kl_costs, token_rewards
from upswing.text.discriminators import build_discriminator, discriminator_loss
from upswing.text.judge import Judge, Reward
from upswing.text.model import LanguageModel
from upswing.text.sampling import sample
from upswing.text.sequences import lengths_of

Metrics = dict[str, Any]
PHASES = ("pretraining", "discriminator", "adversarial")
HELD_OUT_PERIOD = 10


class Training:
    """The networks and counters of one run.

    Every epoch and round draws its random numbers from the seed and its own number. So a checkpoint needs no
    generator's state, and a resumed run repeats the uninterrupted one bit for bit.
    """

    def __init__(
        self, corpus: Corpus, config: SeqGAN, *, seed: int, alerts: Alerts, reward: Reward | None = None
    ) -> None:
        self.corpus, self.config, self.seed, self.alerts, self.reward = corpus, config, seed, alerts, reward
        self.done = dict.fromkeys(PHASES, 0)
        self.best_epoch = 0
        self.best_nll: float | None = None
        self.first_round: dict[str, float] = {}
        self.seconds: dict[str, float] = defaultdict(float)

        with _seeded(seed):
            self.generator = LanguageModel(corpus, config)
            judged = config.discriminator != "none"
            self.discriminator = build_discriminator(corpus.vocabulary.inputs, config) if judged else None
        self.pretrained = copy.deepcopy(self.generator)
        self.lagged = copy.deepcopy(self.generator) if config.completion_lag else None
        learners = (self.generator, config.mle_lr), (self.discriminator, config.discriminator_lr)
        self.descents = {
            phase: GuardedAdam(module, lr=lr, max_grad_norm=config.max_grad_norm)
            for phase, (module, lr) in zip(PHASES, (*learners, (self.generator, config.lr)), strict=True)
            if module is not None
        }

    def total(self, phase: str) -> int:
        """How many epochs or rounds `phase` has, as far as is known now."""
        config = self.config
        if phase == "pretraining":
            stalled = 0 < config.patience <= self.done[phase] - self.best_epoch
            return self.done[phase] if stalled else config.mle_epochs
        if phase == "discriminator":
            return config.discriminator_epochs if self.discriminator and config.rounds else 0
        return config.rounds

    def advance(self, phase: str) -> Metrics:
        """Run the next epoch or round of `phase`."""
        number = self.done[phase] + 1
        step = (self._pretrain, self._pretrain_discriminator, self._play_round)[PHASES.index(phase)]
        with _seeded(self.seed, PHASES.index(phase) + 1, number) as rng:
            metrics = step(number, rng)
        self.done[phase] = number
        if phase == "pretraining" and number == self.total(phase):
            for model in filter(None, (self.generator, self.lagged)):
                model.load_state_dict(self.pretrained.state_dict())
        return {"phase": phase, "step": number, **metrics}

    def _pretrain(self, epoch: int, rng: np.random.Generator) -> Metrics:
        total, count = 0.0, 0
        for real in self._epoch(rng):
            loss, choices = self.generator.loss(real), int(self.generator.chosen(real).sum())
            self.descents["pretraining"].step(loss / choices)
            total, count = total + loss.item(), count + choices
        metrics: Metrics = {"train_nll": total / count, **self._held_out()}
        nll: Any = metrics.get("held_out_nll")
        if self.best_nll is None or nll < self.best_nll or not self.config.patience:
            self.best_epoch, self.best_nll = epoch, nll
            self.pretrained.load_state_dict(self.generator.state_dict())
        return metrics

    def _pretrain_discriminator(self, epoch: int, rng: np.random.Generator) -> Metrics:
        return self._train_discriminator(self._epoch(rng), rng)

    def _play_round(self, round: int, rng: np.random.Generator) -> Metrics:
        config, vocabulary = self.config, self.corpus.vocabulary
        judge = Judge(self.discriminator, self.reward, vocabulary, config)
        with self._timed("rewards"):
            tokens = sample(self.generator, config.round_size, rng)
            policy = self.lagged or self.generator
            rewards = token_rewards(policy, tokens, judge, completions=config.completions, rng=rng)
        metrics = {source: float(batches[0].mean()) for source, batches in judge.given.items()}
        with self._timed("generator"):
            metrics |= self._train_generator(tokens, rewards, rng)
        if self.discriminator and config.discriminator_steps:
            with self._timed("discriminator"):
                metrics |= self._train_discriminator((self._real(rng) for _ in range(config.discriminator_steps)), rng)
        if round % HELD_OUT_PERIOD == 0 or round == config.rounds:
            metrics |= self._held_out()

        self.first_round = self.first_round or {name: metrics[name] for name in health.DIVERSITY}
        health.check_scores(self.alerts, round, judge.given, vocabulary.decode(tokens[:, :1])[0])
        health.check_diversity(self.alerts, round, metrics, self.first_round)
        return metrics

    def _train_generator(self, tokens: Tensor, rewards: Tensor, rng: np.random.Generator) -> Metrics:
        """One REINFORCE step on the generator's own `tokens` and their `rewards`, both `[T, N]`."""
        config, generator = self.config, self.generator
        chosen, log_probs = generator.chosen(tokens), generator.log_probs(tokens)
        with torch.no_grad():
            log_ratio = log_probs - self.pretrained.log_probs(tokens)
        weights = advantages(rewards, chosen, completed=config.completions > 0) if config.baseline else rewards
        loss = generator_loss(log_probs, weights - config.kl_weight * kl_costs(log_ratio, chosen), chosen)
        if config.likelihood_weight:
            loss = loss + config.likelihood_weight * generator.loss(self._real(rng)) / config.batch_size
        grad_norm = self.descents["adversarial"].step(loss)
        if self.lagged:
            for old, new in zip(self.lagged.parameters(), generator.parameters(), strict=True):
                old.detach().lerp_(new.detach(), 1 - config.completion_lag)
        return {
            "entropy": -log_probs.sum().item() / int(chosen.sum()),
            "kl": float(log_ratio.sum()) / config.round_size,
            "distinct": tokens.unique(dim=1).shape[1] / config.round_size,
            "length": float(lengths_of(tokens).float().mean()),
            "grad_norm": grad_norm,
        }

    def _train_discriminator(self, batches: Iterator[Tensor], rng: np.random.Generator) -> Metrics:
        """One update on each batch of real text, beside as many fresh samples."""
        assert self.discriminator is not None
        results = []
        for real in batches:
            loss, accuracy = discriminator_loss(self.discriminator, real, sample(self.generator, real.shape[1], rng))
            self.descents["discriminator"].step(loss)
            results.append((loss.item(), accuracy))
        return dict(zip(("discriminator_loss", "accuracy"), np.mean(results, axis=0).tolist(), strict=True))

    def _epoch(self, rng: np.random.Generator) -> Iterator[Tensor]:
        train = self.corpus.train
        batches = math.ceil(len(train) / self.config.batch_size)
        return map(train.batch, np.array_split(rng.permutation(len(train)), batches))

    def _real(self, rng: np.random.Generator) -> Tensor:
        return self.corpus.train.batch(rng.integers(len(self.corpus.train), size=self.config.batch_size))

    def _held_out(self) -> Metrics:
        return {"held_out_nll": self.generator.nll(self.corpus.held_out)} if self.corpus.held_out else {}

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began

    def _networks(self) -> dict[str, torch.nn.Module]:
        names = ("generator", "pretrained", "lagged", "discriminator")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def state(self) -> dict[str, Any]:
        """A checkpoint's tree. It shares memory with the networks."""
        return {
            "networks": {name: network.state_dict() for name, network in self._networks().items()},
            "descents": {phase: descent.state() for phase, descent in self.descents.items()},
            "done": dict(self.done),
            "best": {"epoch": self.best_epoch, "nll": self.best_nll},
            "first_round": self.first_round,
            "findings": [dataclasses.asdict(finding) for finding in self.alerts.findings],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, network in self._networks().items():
            network.load_state_dict(state["networks"][name])
        for phase, descent in self.descents.items():
            descent.load_state(state["descents"][phase])
        self.done, self.first_round = dict(state["done"]), dict(state["first_round"])
        self.best_epoch, self.best_nll = state["best"]["epoch"], state["best"]["nll"]
        self.alerts.findings = [Finding(**finding) for finding in state["findings"]]


@contextmanager
def _seeded(*key: int) -> Iterator[np.random.Generator]:
    """A NumPy generator for `key`. Torch's global one, which dropout uses, is seeded and then put back."""
    rng = np.random.default_rng(key)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        yield rng
