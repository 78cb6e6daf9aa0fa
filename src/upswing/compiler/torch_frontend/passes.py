"""A pass is some torch code, recorded, checked for side effects, and lowered."""

import inspect
import io
import random
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution

from upswing.base.garbage import without_gc
from upswing.base.sites import place_of
from upswing.compiler.codegen.linking import Linked
from upswing.compiler.graph.nodes import Leaf, Node, walk
from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import PerStep
from upswing.compiler.torch_frontend.integers import TOO_LARGE
from upswing.compiler.torch_frontend.plans import Work as Work
from upswing.compiler.torch_frontend.plans import planned
from upswing.compiler.torch_frontend.recording import Fault, Recording
from upswing.compiler.torch_frontend.rules import InexactError, UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Mirror, Weights

HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global_{kind}") for kind in HOOKS]


Describe = Callable[[Recording], Work]


class Pass:
    """Besides its writes and inputs, `link` needs an array for each of `sums`, and `("gradient", name)` for weights."""

    @without_gc()
    def __init__(self, weights: Weights, describe: Describe, *watches: Watch) -> None:
        recording, work = record(weights, describe, *watches)
        sums: dict[Hashable, Node] = dict([*work.sums.items(), *recording.faults.items()])
        self.may_be_inexact = any(fault.is_inexact for fault in recording.faults)
        self.shapes, self.sums = {name: node.shape for name, node in work.writes.items()}, list(sums)
        self.plan = planned(work._replace(sums=sums), weights.bf16)
        self.kept, self._weights = Mirror(recording.kept), weights
        self._arrays: dict[Hashable, Array] = {
            **{("weight", name): array for name, array in zip(weights.named, weights.arrays, strict=True)},
            **{("kept", k): array for k, array in enumerate(self.kept.arrays)},
            **{("constant", k): array for k, array in enumerate(recording.constants)},
        }

    def link(self, arrays: Mapping[Hashable, Array | PerStep], arena: Array | None = None) -> Linked:
        return self.plan.link({**self._arrays, **arrays}, arena)

    def pull(self) -> tuple[int, int]:
        """Read the buffers again. The result changes whenever they or the weights have."""
        self.kept.pull()
        return self._weights.version, self.kept.version

    def check(self, sums: Array) -> None:
        """Raise if `sums [..., len(self.sums)]` count a fault. An inexact number may be why an index is wrong."""
        faults = [name for k, name in enumerate(self.sums) if isinstance(name, Fault) and sums[..., k].any()]
        if inexact := [fault for fault in faults if fault.is_inexact]:
            raise InexactError(f"{TOO_LARGE} or are divided by 0 ({inexact[0].place})")
        if faults:
            raise IndexError(
                f"An index is out of range ({faults[0].place}). Is a table smaller than the codes in it need?"
            )


def record(weights: Weights, describe: Describe, *watches: Watch) -> tuple[Recording, Work]:
    recording = Recording(weights.named)
    try:
        is_own = any(watch.has_users_code for watch in watches)
        with _without_side_effects(watches) if is_own else nullcontext(), recording.running():
            return recording, describe(recording)
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"code that raises {type(error).__name__} when it is recorded: {error}") from error


def used_constants(recording: Recording, results: list[Node]) -> list[Any]:
    names = (node.name for node in walk(results) if isinstance(node, Leaf) and isinstance(node.name, tuple))
    return [recording.constants[k].tolist() for kind, k in names if kind == "constant"]


@contextmanager
def _without_side_effects(watches: tuple[Watch, ...]) -> Iterator[None]:
    """A replay would not repeat them."""
    printed, random_state, validates = io.StringIO(), _random_state(), Distribution._validate_args
    Distribution.set_default_validate_args(False)  # Those checks read values. The guards find a NaN all the same.
    try:
        with redirect_stdout(printed):
            yield
    finally:
        Distribution.set_default_validate_args(validates)
        if printed.tell():
            sys.stdout.write(printed.getvalue())
        changed = [watch.undo() for watch in watches if watch.has_changed()]
    if changed:
        raise UnsupportedError(f"a side effect on {changed[0]}")
    if printed.tell():
        raise UnsupportedError("code that prints")
    if _random_state() != random_state:
        raise UnsupportedError("code that draws from Python's or NumPy's random numbers")


def _random_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), *rest


def require_recordable(policy: nn.Module) -> None:
    """Refuse what no recording could see or hold: hooks, compiled modules, other devices and other dtypes."""
    for hooks in GLOBAL_HOOKS:
        _refuse_hooks(hooks, "every module")
    for name, module in policy.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod") or module._compiled_call_impl:
            raise UnsupportedError(f"{name or 'a policy'}, which is scripted or compiled")
        for kind in HOOKS:
            _refuse_hooks(getattr(module, f"_{kind}"), name or "the policy")
    for name, tensor in (*policy.named_parameters(), *policy.named_buffers()):
        if not tensor.is_cpu:
            raise UnsupportedError(f"on the device {tensor.device}")
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise UnsupportedError(f"{name}, which is {str(tensor.dtype).removeprefix('torch.')}")
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            _refuse_hooks(hooks, name)


def _refuse_hooks(hooks: Any, owner: str) -> None:
    for hook in (hooks or {}).values():
        place = f" ({place_of(hook)})" if inspect.isfunction(hook) or inspect.ismethod(hook) else ""
        raise UnsupportedError(f"a hook on {owner}{place}")
