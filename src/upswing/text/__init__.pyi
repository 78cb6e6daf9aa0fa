from .runs import load, resume
from .seqgan.bleu import bleu, self_bleu
from .seqgan.evaluation import Scores, compare, evaluate, plot
from .seqgan.fitting import fit, steer
from .seqgan.generator import Generator
from .seqgan.options import SeqGAN
from .tuning.fitting import tune
from .tuning.options import Tuning
from .tuning.rewards import Classifier, Conversational, Discriminator
from .tuning.tuned import TunedModel

__all__ = [
    "Classifier",
    "Conversational",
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
