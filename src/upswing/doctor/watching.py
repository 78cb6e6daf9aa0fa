"""`watch()`: the doctor around a block of code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from upswing.base.settings import checked
from upswing.doctor import patches
from upswing.doctor.panel import Panel
from upswing.doctor.report import Casebook, Report, is_explained
from upswing.doctor.taps import tapped
from upswing.doctor.tracer import Tracer
from upswing.doctor.updates import Updates

# A loop that never steps must stop too, yet one that accumulates gradients must get to its step.
PASSES_PER_UPDATE = 64


class _Enough(BaseException):
    """Ends the watched block. It is no `Exception`, so that the block's own handlers let it pass."""


@contextmanager
def watch(*, updates: int | None = None) -> Iterator[Report]:
    """Watch the PyTorch code that this thread runs in the block. The report is filled in when the block ends.

    An error passes through unchanged, with the report as a note under its traceback. With `updates`, the block
    is left once an optimizer has made that many steps.
    """
    limit = checked("updates", updates, int | None, at_least=1)

    def stop_at_limit(done: Updates) -> None:
        if limit is None:
            return
        steps = max([done.steps, *(weight.steps for weight in panel.ledger.weights() if weight.managed)])
        if steps >= limit or (not steps and done.backwards.total() >= limit * PASSES_PER_UPDATE):
            raise _Enough

    report, casebook = Report(), Casebook()
    panel = Panel(casebook)
    tracer = Tracer(panel, stop_at_limit)

    def conclude(*, complete: bool) -> None:
        panel.tell("finish", complete=complete)
        report.findings = casebook.findings()
        report.recognised, report.unchecked = casebook.recognised(), casebook.unchecked
        if panel.lapse:
            report.notes.append(f"Some operations could not be inspected ({panel.lapse}).")
        if not (tracer.updates.backwards or report.findings):
            report.notes.append("No backward pass was seen, so only the forward pass was checked.")

    try:
        with ExitStack() as stack:
            panel.ledger.on_new_weight = stack.enter_context(tapped(panel.tell_env_call))
            patches.install(tracer, stack)
            yield report
    except _Enough:
        conclude(complete=False)
    except BaseException as error:
        conclude(complete=isinstance(error, SystemExit) and not error.code)
        if isinstance(error, Exception):
            panel.tell("crashed", error)
            if not is_explained(error):
                report.notes.append(f"The {type(error).__name__} is unexplained: no rule traced its cause.")
            if report.findings:
                error.add_note(f"\n{report}")
        raise
    else:
        conclude(complete=True)
