"""One discrete sub-action in a pass, on whichever kernels suit its number of choices."""

from upswing.engines.native.buffers import buffer
from upswing.kernels import categorical, few_choices
from upswing.kernels.compile import Array
from upswing.kernels.program import Program
from upswing.kernels.transpose import transpose


class Choices:
    """Adds the call that fills `summary [N, 3]` from `logits [N, choices]`."""

    def __init__(self, program: Program, logits: Array) -> None:
        self.logits, self._is_few = logits, logits.shape[1] <= few_choices.MOST
        if self._is_few:
            self._across, self.summary = buffer(*logits.T.shape), buffer(categorical.SUMMARY_SIZE, len(logits)).T
            program.add(transpose, logits, self._across)
            program.add(few_choices.summarise, self._across, self.summary.T)
        else:
            self.summary = buffer(len(logits), categorical.SUMMARY_SIZE)
            program.add(categorical.summarise, logits, self.summary)

    def backward(self, program: Program, action: Array, d_log_prob: Array, d_entropy: Array, d_logits: Array) -> None:
        """`action` and the two derivatives are contiguous, `[N]`."""
        if self._is_few:
            d_across, rows = buffer(*self._across.shape), (action[None], d_log_prob[None], d_entropy[None])
            program.add(few_choices.pick_backward, self._across, self.summary.T, *rows, d_across)
            program.add(transpose, d_across, d_logits)
        else:
            program.add(categorical.pick_backward, self.logits, self.summary, action, d_log_prob, d_entropy, d_logits)
