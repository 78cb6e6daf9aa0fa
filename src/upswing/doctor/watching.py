"""`watch()`: the doctor around a block of code, and the hooks that it puts in place for as long as that runs."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import distributions, nn
from torch.autograd import Variable
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import _get_current_function_mode, _pop_mode, _push_mode

from upswing.base.settings import checked
from upswing.doctor.report import THROUGHOUT, Findings, Report, is_explained
from upswing.doctor.rules import RuleSet
from upswing.doctor.tracer import Tracer
from upswing.doctor.tracing.env_calls import listening_to_envs
from upswing.doctor.tracing.operations import DISTRIBUTIONS, RECURRENT
from upswing.doctor.updates import Updates

# A loop that never steps must stop too, yet one that accumulates gradients must get to its step.
PASSES_PER_UPDATE = 64
# Under any mode these leave their fused path, whose results differ, above all at padded positions.
FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class _LimitReached(BaseException):
    """Ends the watched block. It is no `Exception`, so that the block's own handlers let it pass."""


@contextmanager
def watch(*, updates: int | None = None, throughout: bool = False) -> Iterator[Report]:
    """Watch the PyTorch code that this thread runs in the block. The report is filled in when the block ends.

    An error passes through unchanged, with the report as a note under its traceback. With `updates`, the block
    is left once an optimizer has made that many steps. After some seconds of a long run the doctor has seen enough, and
    stands back, unless it is to watch `throughout`.
    """
    limit = checked("updates", updates, int | None, at_least=1)

    def stop_at_limit(done: Updates) -> None:
        if limit is None:
            return
        steps = max([done.steps, *(weight.steps for weight in rule_set.history.weights() if weight.managed)])
        if steps >= limit or (not steps and done.backwards.total() >= limit * PASSES_PER_UPDATE):
            raise _LimitReached

    report, findings = Report(), Findings()
    rule_set = RuleSet(findings)
    tracer = Tracer(rule_set, stop_at_limit, throughout=checked("throughout", throughout, bool))

    def conclude(*, complete: bool) -> None:
        if step := rule_set.history.stood_back_at:
            findings.unchecked.append(
                f"most of what came after step {step:,}, when the doctor stood back. {THROUGHOUT}"
            )
        rule_set.notify("finish", complete=complete and not step)
        report.findings = findings.in_causal_order()
        report.recognised, report.unchecked = findings.recognised(), findings.unchecked
        if rule_set.inspection_error:
            report.notes.append(f"Some operations could not be inspected ({rule_set.inspection_error}).")
        if not (tracer.updates.backwards or report.findings):
            report.notes.append("No backward pass was seen, so only the forward pass was checked.")

    try:
        with ExitStack() as stack:
            rule_set.history.on_new_weight = stack.enter_context(listening_to_envs(tracer.updates.env_call))
            _install_hooks(tracer, stack)
            yield report
    except _LimitReached:
        conclude(complete=False)
    except BaseException as error:
        conclude(complete=isinstance(error, SystemExit) and not error.code)
        if isinstance(error, Exception):
            rule_set.notify("crashed", error)
            if not is_explained(error):
                report.notes.append(f"The {type(error).__name__} is unexplained: no rule traced its cause.")
            if report.findings:
                error.add_note(f"\n{report}")
        raise
    else:
        conclude(complete=True)


def _install_hooks(tracer: Tracer, stack: ExitStack) -> None:
    """Put every hook and patch in place. Closing `stack` takes them all away."""

    def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        if name in vars(owner):
            stack.callback(setattr, owner, name, vars(owner)[name])
        else:
            stack.callback(delattr, owner, name)
        setattr(owner, name, replacement)

    def as_one(owner: type, name: str, op: str, when: Callable[[Any], bool] | None = None) -> None:
        replace(owner, name, _one_operation(tracer, op, getattr(owner, name), when))

    # A distribution's method is a dozen operations, which mean more, and cost less, as one.
    for kind in DISTRIBUTIONS:
        as_one(getattr(distributions, kind), "__init__", kind)
        for method in ("sample", "rsample", "log_prob", "entropy"):
            as_one(getattr(distributions, kind), method, method)
    # TorchScript reads the source of `forward`, so for a layer it is `__call__` that is replaced.
    for kind in RECURRENT:
        layer = getattr(nn, kind)
        as_one(layer, "__call__", kind, functools.partial(_is_stock, layer))
    for layer in FUSED:
        as_one(layer, "__call__", "attention", lambda module: not module.training)
    as_one(Optimizer, "zero_grad", "zero_grad")
    replace(type(Variable), "__call__", _variable(tracer))

    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_register(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        tracer.updates.register(optimizer)

    replace(Optimizer, "add_param_group", add_and_register)
    stack.callback(register_optimizer_step_pre_hook(tracer.updates.before_step).remove)
    stack.callback(register_optimizer_step_post_hook(tracer.updates.after_step).remove)
    compile_function = torch.compile

    @functools.wraps(compile_function)
    def compile_for_later(*args: Any, **kwargs: Any) -> Any:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        return compile_function(*args, **kwargs)

    # Compiled code would hide its operations. The compiler takes seconds to import, so it is told only if used.
    replace(torch, "compile", compile_for_later)
    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    # The history's many small objects would set off full collections, each a walk of all that torch has imported.
    young, middle, old = gc.get_threshold()
    stack.callback(gc.set_threshold, young, middle, old)
    gc.set_threshold(young, middle, 10 * old)
    stack.enter_context(tracer)
    stack.callback(tracer.updates.resume)  # in case a step raises, or it has stood back


def _is_stock(layer: Any, module: nn.Module) -> bool:
    """A subclass with a `forward` of its own takes other arguments, and is traced like any user's code."""
    return type(module).forward is layer.forward


def _one_operation(
    tracer: Tracer, op: str, original: Callable[..., Any], when: Callable[[Any], bool] | None = None
) -> Callable[..., Any]:
    handler = tracer.make_handler(op)

    @functools.wraps(original)
    def traced(*args: Any, **kwargs: Any) -> Any:
        # The tracer is not the current mode in another thread, or inside an operation that it is tracing.
        if is_compiling() or _get_current_function_mode() is not tracer or (when and not when(args[0])):
            return original(*args, **kwargs)
        _pop_mode()
        try:
            return tracer.trace(handler, original, args, kwargs)
        finally:
            _push_mode(tracer)

    return traced


def _variable(tracer: Tracer) -> Callable[..., torch.Tensor]:
    def construct(kind: type, *args: Any, **kwargs: Any) -> torch.Tensor:
        return _one_operation(tracer, "Variable", functools.partial(type.__call__, kind))(*args, **kwargs)

    return construct
