"""A tuned language model, as its user sees it."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from upswing.base.findings import Finding
from upswing.base.settings import checked
from upswing.lm.codec import Codec
from upswing.lm.loading import save_pretrained
from upswing.runs.storage import writing
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import encode, read_prompts
from upswing.text.tuning.sampler import Sampler

ROWS_AT_ONCE = 64


class TunedModel:
    """What `tune` returns, and `load` and `resume` for its runs.

    `model` and `tokenizer` are plain transformers objects. `config` has the options of its training, `metrics` are the
    last step's, `findings` its warnings, and `run_dir` is where it is saved, if it is.
    """

    def __init__(
        self,
        model: Any,
        codec: Codec,
        config: Tuning,
        *,
        metrics: dict[str, Any],
        findings: Sequence[Finding],
        run_dir: Path | None,
    ) -> None:
        self.model, self.tokenizer, self._codec, self.config = model, codec.tokenizer, codec, config
        self.metrics, self.findings, self.run_dir = metrics, list(findings), run_dir

    def sample(
        self,
        prompts: Any = "",
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> list[str]:
        """`n` completions of each prompt, in order and without the prompt. A string is one prompt.

        The length and the temperature are by default those of training. Temperature 0 is greedy.
        """
        config, n = self.config, checked("n", n, int, at_least=1)
        length = checked("max_new_tokens", max_new_tokens, int | None, at_least=1) or config.max_new_tokens
        temperature = checked(
            "temperature", config.temperature if temperature is None else temperature, float, at_least=0
        )
        rng = np.random.default_rng(checked("seed", seed, int | None, at_least=0))
        rows = read_prompts([prompts] if isinstance(prompts, str) else prompts)
        encoded = encode(rows, self._codec, self.model.config, chat=bool(config.chat), room=length)
        ids, texts = [each for each in encoded for _ in range(n)], []
        for start in range(0, len(ids), ROWS_AT_ONCE):
            completions = self._sampler.generate(ids[start : start + ROWS_AT_ONCE], 1, length, temperature, rng)
            texts += self._sampler.texts(completions)
        return texts

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write the model and its tokenizer for `from_pretrained`. Adapters are merged in, so it needs no peft."""
        with writing(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
            save_pretrained(self.model, self.tokenizer, Path(folder))

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.model, self._codec)
