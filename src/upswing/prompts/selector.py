"""What a run leaves behind: the thing that chooses examples for a new question."""

from collections.abc import Iterable, Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from upswing.base.errors import ShapeError
from upswing.base.findings import Finding
from upswing.base.guards import require_finite
from upswing.config.fields import checked
from upswing.prompts.encoders import Encoder, embed
from upswing.prompts.examples import Example, positions
from upswing.prompts.methods import Method, Methods
from upswing.prompts.pool import Pool
from upswing.prompts.report import Report
from upswing.prompts.templates import Template


class Selector:
    """Comes from `fit`, `resume` or `load`.

    `method` is how it chooses: `learnt`, unless another did better on dev. `report` is the comparison, or
    None if no question was held out. `findings` are the run's warnings. `template` is that of its
    `ModelReward`.
    """

    def __init__(
        self,
        pool: Pool,
        methods: Methods,
        encoder: Encoder,
        *,
        template: Template | None,
        report: Report | None,
        findings: Sequence[Finding],
    ) -> None:
        self._pool, self._methods, self._encoder = pool, methods, encoder
        self.template, self.report, self.findings = template, report, list(findings)
        self.method: Method = report.chosen if report else "learnt"

    def select(self, text: str, *, candidates: Iterable[int] | None = None) -> list[Example]:
        """The examples to show before the question `text`, in order, out of the pool or its `candidates`."""
        text = checked("text", text, str)
        if self.method in ("learnt", "nearest"):
            vector = embed(self._encoder, [text])[0]
        else:
            vector = torch.zeros(self._methods.policy.candidates.shape[1])
        return self.select_embedded(text, vector, candidates=candidates)

    def select_embedded(
        self, text: str, embedding: Tensor | ArrayLike, *, candidates: Iterable[int] | None = None
    ) -> list[Example]:
        """`select` for a question whose `embedding` [D] the run's encoder has already made."""
        policy = self._methods.policy
        vector = torch.as_tensor(embedding, dtype=torch.float32).detach().cpu()
        if vector.shape != policy.candidates.shape[1:]:
            raise ShapeError(
                f"The question's embedding has shape {list(vector.shape)}, and the run's have "
                f"{list(policy.candidates.shape[1:])}. Use the encoder that it was trained with."
            )
        require_finite(vector.numpy(), lambda value, at: f"embedding{list(at)} is {value}. Check the encoder.")
        shots = 0 if self.method == "zero-shot" else policy.shots
        offered = torch.from_numpy(self._pool.require_enough(text, positions("candidates", candidates), shots))
        (picks,) = self._methods.picks(self.method, [text], normalize(vector[None], dim=1), offered[None])
        return self._pool.take(picks)
