"""One pretraining for every arm of a text benchmark, so that the arms differ only in what follows it."""

import dataclasses
import time
from typing import Any

from upswing.base.guards import Alerts
from upswing.text.seqgan.corpus import Corpus
from upswing.text.seqgan.fitting import finish
from upswing.text.seqgan.generator import Generator
from upswing.text.seqgan.options import SeqGAN
from upswing.text.seqgan.training import GeneratorTraining


class Pretraining:
    """A pretrained generator and discriminator. `seconds` is their CPU time."""

    def __init__(self, corpus: Corpus, config: SeqGAN, seed: int) -> None:
        began = time.process_time()
        self.training = GeneratorTraining(corpus, config, seed=seed, alerts=Alerts())
        for phase in ("pretraining", "discriminator"):
            while self.training.done[phase] < self.training.total(phase):
                self.training.advance(phase)
        self.seconds = time.process_time() - began

    def branch(self, reward: Any = None, **options: Any) -> tuple[Generator, float]:
        """Finish the training under other options. The CPU seconds include the pretraining's."""
        began, pretraining = time.process_time(), self.training
        config = dataclasses.replace(pretraining.config, **options)
        arm = GeneratorTraining(pretraining.corpus, config, seed=pretraining.seed, alerts=Alerts(), reward=reward)
        arm.load_state(pretraining.state())
        return finish(arm, None, progress=False).adversarial, self.seconds + time.process_time() - began
