"""Text generators: maximum likelihood, then SeqGAN's REINFORCE against a discriminator or any reward."""

from upswing.config.text import SeqGAN
from upswing.text.evaluation import Scores, compare, evaluate, plot
from upswing.text.fitting import fit, resume
from upswing.text.generator import Generator
from upswing.text.overlap import bleu, self_bleu
from upswing.text.saving import load

__all__ = [
    "Generator",
    "Scores",
    "SeqGAN",
    "bleu",
    "compare",
    "evaluate",
    "fit",
    "load",
    "plot",
    "resume",
    "self_bleu",
]
