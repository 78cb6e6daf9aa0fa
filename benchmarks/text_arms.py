"""One pretraining for every arm of a text benchmark, so that the arms differ only in what follows it."""

import dataclasses
import time
from typing import Any

from upswing.base.guards import Alerts
from upswing.text.corpus import Corpus
from upswing.text.fitting import finish
from upswing.text.generator import Generator
from upswing.text.options import SeqGAN
from upswing.text.training import GeneratorTraining


class Trunk:
    """A pretrained generator and discriminator. `seconds` is their CPU time."""

    def __init__(self, corpus: Corpus, config: SeqGAN, seed: int) -> None:
        began = time.process_time()
        self.training = GeneratorTraining(corpus, config, seed=seed, alerts=Alerts())
        for phase in ("pretraining", "discriminator"):
            while self.training.done[phase] < self.training.total(phase):
                self.training.advance(phase)
        self.seconds = time.process_time() - began

    def branch(self, reward: Any = None, **options: Any) -> tuple[Generator, float]:
        """Finish the training under other options. The CPU seconds include the trunk's."""
        began, trunk = time.process_time(), self.training
        config = dataclasses.replace(trunk.config, **options)
        arm = GeneratorTraining(trunk.corpus, config, seed=trunk.seed, alerts=Alerts(), reward=reward)
        arm.load_state(trunk.state())
        return finish(arm, None, progress=False), self.seconds + time.process_time() - began
