"""A trained text generator, as its user sees it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from upswing.base.errors import ConfigError, DataError
from upswing.base.findings import Finding
from upswing.base.settings import checked, one_of
from upswing.text.files import Lines, read_lines
from upswing.text.seqgan.corpus import Corpus, Sequences, split
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.sampling import sample_chunks


class Generator:
    """Writes and scores text. `fit`, `steer`, `resume` and `load` return one.

    Training gives two: `pretrained` is the generator as pretraining left it, and `adversarial` as the rounds did. Each
    has both. `model` is its `nn.Module`, `findings` are the warnings of its training, and `run_dir` is where it is
    saved, if it is.
    """

    def __init__(
        self,
        model: LanguageModel,
        corpus: Corpus,
        *,
        pretrained: LanguageModel | None = None,
        findings: Sequence[Finding] = (),
        run_dir: Path | None = None,
        recommends_better: bool = False,
    ) -> None:
        self.model, self.corpus = model, corpus
        self.findings, self.run_dir = list(findings), run_dir
        self._recommends_better = recommends_better
        self.pretrained = self.adversarial = self
        if pretrained is not None:
            self.pretrained = Generator(
                pretrained, corpus, findings=findings, run_dir=run_dir, recommends_better=recommends_better
            )
            self.pretrained.adversarial = self

    @property
    def vocabulary(self) -> list[str]:
        """The tokens that it can write, commonest first."""
        return list(self.corpus.vocabulary.tokens)

    @cached_property
    def held_out_nll(self) -> float:
        """`nll` of the lines that were kept out of training, or NaN if there are none."""
        return self.model.nll(self.corpus.held_out)

    @property
    def better(self) -> "Generator":
        """`pretrained` or `adversarial`: whichever has the lower `held_out_nll`."""
        return self.pretrained if self.pretrained.held_out_nll < self.adversarial.held_out_nll else self.adversarial

    @property
    def recommended(self) -> "Generator":
        """`better`, or `adversarial` if the rounds had a reward. `fit` returns it, and the command samples from it."""
        return self.better if self._recommends_better else self.adversarial

    @property
    def name(self) -> str:
        """Which of the two it is: "pretrained" or "adversarial"."""
        return "adversarial" if self is self.adversarial else "pretrained"

    def tokenize(self, text: str) -> list[str]:
        """The words or characters of `text`, split as the training lines were."""
        return split(text, self.corpus.vocabulary.unit)

    def sample(
        self,
        n: int = 1,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        prompt: str | None = None,
        prefix: str | None = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> list[str]:
        """`n` texts that begin with `prompt`, also called their `prefix`, and are cut off `max_new_tokens` after it.

        Logits are divided by `temperature`, and 0 is greedy. `top_k` keeps the likeliest tokens at each step.
        """
        start = self._encode_prefix(checked("prefix", one_of(prompt=prompt, prefix=prefix), str | None) or "")
        more = checked("max_new_tokens", max_new_tokens, int | None, at_least=1) or self.model.longest
        chunks = sample_chunks(
            self.model,
            checked("n", n, int, at_least=0),
            np.random.default_rng(checked("seed", seed, int | None, at_least=0)),
            prefix=start,
            temperature=checked("temperature", temperature, float, at_least=0),
            top_k=checked("top_k", top_k, int | None, at_least=1),
        )
        return [text for tokens in chunks for text in self.corpus.vocabulary.decode(tokens[: len(start) + more])]

    def nll(self, lines: Lines, *, temperature: float = 1.0) -> float:
        """The mean negative log-likelihood of a token of `lines`, a path or strings, in nats.

        The end of a line counts as a token. What the generator cannot write is left out: see `coverage`.
        """
        temperature = checked("temperature", temperature, float, at_least=0.01)
        sequences, _ = self._writable(lines)
        return self.model.nll(sequences, temperature=temperature)

    def coverage(self, lines: Lines) -> float:
        """The share of the tokens of `lines` that `nll` scores: known ones, in lines of a possible length."""
        sequences, tokens = self._writable(lines)
        return int((sequences.ids < self.corpus.vocabulary.outputs).sum()) / tokens

    def copied(self, texts: Sequence[str]) -> float:
        """The share of `texts` that are, token for token, lines of the training set."""
        if isinstance(texts, str) or not len(texts):
            raise DataError("copied takes a list of one or more texts, such as generator.sample(1000).")
        keys = [np.array(self._encode(text), np.int32).tobytes() for text in texts]
        found = set(keys).intersection(row.tobytes() for row in self.corpus.train)
        return sum(key in found for key in keys) / len(keys)

    def _encode(self, text: str) -> list[int]:
        return self.corpus.vocabulary.encode(self.tokenize(text))

    def _writable(self, lines: Lines) -> tuple[Sequences, int]:
        """The lines of a length that the model can write, and the number of tokens in all lines."""
        rows = [self._encode(line) for line in read_lines(lines).values()]
        possible = [row for row in rows if self.model.shortest <= len(row) <= self.model.longest]
        return Sequences.of(possible), sum(map(len, rows))

    def _encode_prefix(self, prefix: str) -> list[int]:
        vocabulary, tokens = self.corpus.vocabulary, self.tokenize(prefix)
        if vocabulary.unit == "char" and tokens and prefix[-1].isspace():
            tokens.append(" ")
        ids = vocabulary.encode(tokens)
        if vocabulary.unknown in ids:
            raise ConfigError(
                f"The prefix has {tokens[ids.index(vocabulary.unknown)]!r}, which is not in the generator's "
                "vocabulary. Spell it as the training text does, with its case and punctuation."
            )
        if len(ids) > self.model.longest:
            raise ConfigError(
                f"The prefix has {len(ids):,} tokens, and this generator writes at most "
                f"{self.model.longest:,}, as many as its longest training line. Shorten the prefix."
            )
        return ids
