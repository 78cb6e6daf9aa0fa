"""SeqGAN (Yu et al. 2017), one epoch or round at a time."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.engines.torch.optimizer import GuardedAdam
from upswing.runs.loop import Metrics
from upswing.text.baselines import kl_penalties
from upswing.text.seqgan.corpus import Corpus, lengths_of
from upswing.text.seqgan.discriminators import DenseDiscriminator, build_discriminator, discriminator_loss
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import SeqGAN, with_defaults
from upswing.text.seqgan.rewards import (
    SequenceScorer,
    TextReward,
    UserReward,
    advantages,
    dense_advantages,
    generator_loss,
    token_rewards,
)
from upswing.text.seqgan.sampling import sample
from upswing.text.training import CPU, DIVERSITY, Stopwatch, check_diversity, seeded

PHASES = ("pretraining", "discriminator", "adversarial")
HELD_OUT_PERIOD = 10


class GeneratorTraining:
    """The networks and counters of one run.

    Every epoch and round draws its random numbers from the seed and its own number, so a resumed run repeats the
    uninterrupted one bit for bit.
    """

    def __init__(
        self,
        corpus: Corpus,
        config: SeqGAN,
        *,
        seed: int,
        alerts: Alerts,
        reward: TextReward | None = None,
        device: torch.device = CPU,
    ) -> None:
        config = with_defaults(
            config,
            lines=len(corpus.train),
            tokens=len(corpus.train.ids) + len(corpus.train),
            vocabulary=corpus.vocabulary.outputs,
            has_reward=reward is not None,
        )
        self.config: Any = config  # Its type cannot say that the Nones are gone.
        self.corpus, self.seed, self.alerts, self.device = corpus, seed, alerts, device
        self.reward = None if reward is None else UserReward(reward, config)
        self.done = dict.fromkeys(PHASES, 0)
        self.best_epoch = 0
        self.best_nll: float | None = None
        self.first_round: dict[str, float] = {}
        self.stopwatch, self._is_updating = Stopwatch(), False

        with seeded(seed):
            self.generator = LanguageModel(corpus, config).to(device)
            has_discriminator = config.discriminator != "none"
            self.discriminator = build_discriminator(self.generator, config).to(device) if has_discriminator else None
        self.pretrained = copy.deepcopy(self.generator)
        self.average = copy.deepcopy(self.generator) if config.mle_average and config.mle_epochs else None
        self.lagged = copy.deepcopy(self.generator) if config.completion_lag else None
        self.optimizers = {
            "pretraining": self._adam(self.generator, self.config.mle_lr),
            "adversarial": self._adam(self.generator, self.config.lr),
        }
        if self.discriminator is not None:
            self.optimizers["discriminator"] = self._adam(self.discriminator, config.discriminator_lr)

    @property
    def updates(self) -> int:
        return sum(self.done.values())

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
        number, self._is_updating = self.done[phase] + 1, phase != "adversarial"
        step = (self._pretrain, self._pretrain_discriminator, self._play_round)[PHASES.index(phase)]
        with seeded(self.seed, PHASES.index(phase) + 1, number, device=self.device) as rng:
            metrics = step(number, rng)
        self.done[phase] = number
        if phase == "pretraining" and number == self.total(phase):
            self.start_from(self.pretrained)
        self._is_updating = False
        return {"phase": phase, "step": number, "lr": self.optimizers[phase].lr, **metrics}

    def start_from(self, pretrained: LanguageModel) -> None:
        """Begin the rounds from these weights."""
        for model in filter(None, (self.pretrained, self.generator, self.lagged)):
            model.load_state_dict(pretrained.state_dict())
        if isinstance(self.discriminator, DenseDiscriminator):
            self.discriminator.start_from(pretrained)

    def _adam(self, network: torch.nn.Module, lr: Any) -> GuardedAdam:
        return GuardedAdam(network, lr=lr, max_grad_norm=self.config.max_grad_norm)

    def _pretrain(self, epoch: int, rng: np.random.Generator) -> Metrics:
        config, train, total, count = self.config, self.corpus.train, 0.0, 0
        batches = train.shuffled(config.batch_size, rng, by_length=config.group_by_length)
        # Among batches of like length, each one's own mean would make a short line's tokens count for more.
        usual = (len(train.ids) + len(train)) / len(batches) if config.group_by_length else None
        self.generator.train()
        for update, real in enumerate(map(train.batch, batches), start=(epoch - 1) * len(batches)):
            loss, choices = self.generator.loss(real), int(self.generator.chosen(real).sum())
            self.optimizers["pretraining"].step(loss / (usual or choices))
            total, count = total + loss.item(), count + choices
            if self.average:  # At first it reaches back over only a tenth of the updates.
                _update_average(self.average, self.generator, keep=min(config.mle_average, update / (update + 9)))
        result = self.average or self.generator
        self.generator.eval()
        metrics: Metrics = {"train_nll": total / count, **self._held_out(result)}
        nll: Any = metrics.get("held_out_nll")
        if self.best_nll is None or nll < self.best_nll or not self.config.patience:
            self.best_epoch, self.best_nll = epoch, nll
            self.pretrained.load_state_dict(result.state_dict())
        return metrics

    def _pretrain_discriminator(self, epoch: int, rng: np.random.Generator) -> Metrics:
        train = self.corpus.train
        return self._train_discriminator(map(train.batch, train.shuffled(self.config.batch_size, rng)), rng)

    def _play_round(self, round: int, rng: np.random.Generator) -> Metrics:
        config, vocabulary, is_dense = (
            self.config,
            self.corpus.vocabulary,
            isinstance(self.discriminator, DenseDiscriminator),
        )
        scorer = SequenceScorer(None if is_dense else self.discriminator, self.reward, vocabulary, config)
        with self.stopwatch("rewards"):
            tokens = sample(self.generator, config.round_size, rng)
            policy = self.lagged or self.generator
            rewards = token_rewards(policy, tokens, scorer, completions=config.completions, rng=rng)
        metrics = {source: float(batches[0].mean()) for source, batches in scorer.given.items()}
        self._is_updating = True
        with self.stopwatch("generator"):
            metrics |= self._train_generator(tokens, rewards, scorer, rng)
        if self.discriminator and config.discriminator_steps:
            with self.stopwatch("discriminator"):
                metrics |= self._train_discriminator((self._real(rng) for _ in range(config.discriminator_steps)), rng)
        if round % HELD_OUT_PERIOD == 0 or round == config.rounds:
            metrics |= self._held_out(self.generator)

        self.first_round = self.first_round or {name: metrics[name] for name in DIVERSITY}
        example = vocabulary.decode(tokens[:, :1])[0]
        advice = f"Raise kl_weight above {self._kl_weight:.2g}, or lower lr or rounds. The pretrained model is kept."
        scorer.check(self.alerts, round, example)
        check_diversity(self.alerts, f"round {round:,}", metrics, self.first_round, advice)
        return {**metrics, "sample": example}

    def _train_generator(
        self, tokens: Tensor, rewards: Tensor, scorer: SequenceScorer, rng: np.random.Generator
    ) -> Metrics:
        """One REINFORCE step on the generator's own `tokens` and their `rewards`, both `[T, N]`."""
        config, generator, metrics = self.config, self.generator, {}
        chosen, log_probs = generator.chosen(tokens), generator.log_probs(tokens)
        weights = advantages(rewards, chosen, completed=config.completions > 0) if config.baseline else rewards
        with torch.no_grad():
            reference = self.pretrained.log_probs(tokens)
            log_ratio = log_probs - reference
            if isinstance(self.discriminator, DenseDiscriminator):
                evidence = self.discriminator.eval().evidence(tokens)
                metrics["discriminator_score"] = float(evidence.sum(0).sigmoid().mean())
                weights = weights + dense_advantages(evidence, chosen)
        if self.reward:
            texts = self.corpus.vocabulary.decode(tokens)
            repeats = self.reward.repeat_penalties(texts, scorer.given["reward"][0], reference.sum(0))
            weights = weights - advantages(repeats * chosen, chosen, completed=False)
        loss = generator_loss(log_probs, weights - self._kl_weight * kl_penalties(log_ratio, chosen), chosen)
        metrics["policy_loss"] = loss.item()
        if config.likelihood_weight:
            loss = loss + config.likelihood_weight * generator.loss(self._real(rng)) / config.batch_size
        grad_norm = self.optimizers["adversarial"].step(loss)
        if self.lagged:
            _update_average(self.lagged, generator, keep=config.completion_lag)
        return metrics | {
            "entropy": -log_probs.sum().item() / int(chosen.sum()),
            "kl": float(log_ratio.sum()) / config.round_size,
            "distinct": tokens.unique(dim=1).shape[1] / config.round_size,
            "length": float(lengths_of(tokens).float().mean()),
            "grad_norm": float(grad_norm),
        }

    def _train_discriminator(self, batches: Iterator[Tensor], rng: np.random.Generator) -> Metrics:
        """One update on each batch of real text, beside as many fresh samples."""
        assert self.discriminator is not None
        results = []
        for real in batches:
            loss, accuracy = discriminator_loss(self.discriminator, real, sample(self.generator, real.shape[1], rng))
            self.optimizers["discriminator"].step(loss)
            results.append((loss.item(), accuracy))
        return dict(zip(("discriminator_loss", "accuracy"), np.mean(results, axis=0).tolist(), strict=True))

    @property
    def _kl_weight(self) -> float:
        if self.config.kl_weight is not None:
            return self.config.kl_weight
        return self.reward.kl_weight if self.reward else 0.0

    def _real(self, rng: np.random.Generator) -> Tensor:
        return self.corpus.train.batch(rng.integers(len(self.corpus.train), size=self.config.batch_size))

    def _held_out(self, model: LanguageModel) -> Metrics:
        return {"held_out_nll": model.nll(self.corpus.held_out)} if self.corpus.held_out else {}

    def _networks(self) -> dict[str, torch.nn.Module]:
        names = ("generator", "pretrained", "average", "lagged", "discriminator")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def can_save_after(self, error: BaseException) -> bool:
        """True while a round is only asking for its rewards."""
        return not self._is_updating

    def state(self) -> dict[str, Any]:
        """A checkpoint's tree. It shares memory with the networks."""
        return {
            "networks": {name: network.state_dict() for name, network in self._networks().items()},
            "descents": {phase: optimizer.state() for phase, optimizer in self.optimizers.items()},
            "done": dict(self.done),
            "best": {"epoch": self.best_epoch, "nll": self.best_nll},
            "first_round": self.first_round,
            "reward": self.reward.state() if self.reward else None,
            "findings": [dataclasses.asdict(finding) for finding in self.alerts.findings],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, network in self._networks().items():
            network.load_state_dict(state["networks"][name])
        for phase, optimizer in self.optimizers.items():
            optimizer.load_state(state["descents"][phase])
        if self.reward and state.get("reward"):
            self.reward.load_state(state["reward"])
        self.done, self.first_round = dict(state["done"]), dict(state["first_round"])
        self.best_epoch, self.best_nll = state["best"]["epoch"], state["best"]["nll"]
        self.alerts.findings = [Finding(**finding) for finding in state["findings"]]


@torch.no_grad()
def _update_average(slow: LanguageModel, model: LanguageModel, *, keep: float) -> None:
    for old, new in zip(slow.parameters(), model.parameters(), strict=True):
        old.lerp_(new, 1 - keep)
