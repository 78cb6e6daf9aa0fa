"""Policy gradients on text: tune a pretrained language model, or train a small generator as SeqGAN does."""

from upswing.config.text import SeqGAN, Tuning
from upswing.text.evaluation import Scores, compare, evaluate, plot
from upswing.text.fitting import fit, steer
from upswing.text.generator import Generator
from upswing.text.opening import load, resume
from upswing.text.overlap import bleu, self_bleu
from upswing.text.tuning.rewards import Classifier, Discriminator
from upswing.text.tuning.running import tune
from upswing.text.tuning.tuned import TunedModel

__all__ = [
    "Classifier",
    "Discriminator",
    "Generator",
    "Scores",
    "SeqGAN",
    "TunedModel",
    "Tuning",
    "bleu",
    "compare",
    "evaluate",
    "fit",
    "load",
    "plot",
    "resume",
    "self_bleu",
    "steer",
    "tune",
]
