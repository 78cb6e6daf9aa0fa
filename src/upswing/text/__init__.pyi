from .evaluation import Scores, compare, evaluate, plot
from .fitting import fit, steer
from .generator import Generator
from .opening import load, resume
from .options import SeqGAN, Tuning
from .overlap import bleu, self_bleu
from .tuning.rewards import Classifier, Discriminator
from .tuning.running import tune
from .tuning.tuned import TunedModel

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
