"""What rules a policy out before any of it is recorded."""

import inspect
from typing import Any

import torch
from torch import nn

from upswing.base.sites import place_of
from upswing.compiler.torch_frontend.rules import UnsupportedError

HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global_{kind}") for kind in HOOKS]


def require_plain(policy: nn.Module) -> None:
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
