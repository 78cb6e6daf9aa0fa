"""Which engine runs a policy and why, on which device, in what precision and with how many threads."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from upswing.base.errors import ConfigError
from upswing.compiler.graph.arrays import SPARSE
from upswing.compiler.kernels.processor import BF16_DOT
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.engines.fallback import FallbackEngine
from upswing.engines.interface import ADAM, Engine, Optimizer
from upswing.engines.native.engine import NativeEngine
from upswing.engines.torch.engine import TorchEngine
from upswing.nn.network import EngineName
from upswing.nn.policy import Policy

WIDE_LAYER = 2**21  # Weights. Copies of more than this weigh on the native engine.
FEW_THREADS = 2
MANY_CHOICES = 1024  # With more one-hot inputs than this, torch loses more on them than it wins on a wide layer.
PATIENCE = 20  # Updates running for which a policy is recorded anew. Each costs more than torch's whole update.

SMALL_POLICY = 300_000  # Below this many weights, waking a second thread costs more than it saves.

BF16_FEATURES = "avx512_bf16", "amx_bf16", "bf16"


def make_engine(
    policy: Policy,
    name: EngineName = "auto",
    max_grad_norm: float | None = None,
    threads: int = 1,
    *,
    bf16: bool = False,
    optimizer: Optimizer = ADAM,
    for_agent: bool = False,
) -> tuple[Engine, str]:
    """The engine, and the reason for it in a few words."""
    in_torch = functools.partial(TorchEngine, policy, max_grad_norm, bf16=bf16, optimizer=optimizer)
    natively = functools.partial(NativeEngine, policy, max_grad_norm, threads, bf16=bf16, optimizer=optimizer)
    if name == "torch":
        return in_torch(), "as asked"
    if name == "native":
        return natively(), "as asked"
    if bf16 and _torch_has_better_bf16(policy):
        return in_torch(), "for this CPU's bf16 instructions"
    # Natively, each thread packs the weights for itself, and an agent reads them all again before it acts.
    if (threads > FEW_THREADS or for_agent) and _is_wide(policy):
        return in_torch(), "quicker on layers this wide"
    try:
        native = natively(patience=PATIENCE)
    except UnsupportedError as error:
        return in_torch(), f"native cannot run {error.what}"
    return FallbackEngine(native, in_torch), "compiled for this CPU"


def engine_like(engine: Engine, policy: Policy) -> Engine:
    """An engine of the same kind for a frozen copy of its policy."""
    return make_engine(policy, "torch" if engine.name == "torch" else "auto", bf16=engine.bf16)[0]


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]:.200} Try 'cpu'.") from None
    return device


def _torch_has_better_bf16(policy: Policy) -> bool:
    """The native engine has dot products, for the CPUs that it knows, and leaves Intel's matrix unit idle."""
    has_matrix_unit = torch.cpu.get_capabilities().get("amx_bf16", False)
    return has_bf16("cpu") and (BF16_DOT is None or (has_matrix_unit and _is_large(policy)))


def _is_large(policy: Policy) -> bool:
    return bool(policy.inputs.layout.images) or policy.size > SMALL_POLICY


def _is_wide(policy: Policy) -> bool:
    if policy.network.memory:
        return False  # torch's loop over time costs more than its products save.
    # torch multiplies all the zeros of one-hot inputs, where the native engine looks up a row for each choice.
    if policy.inputs.one_hot_size > max(MANY_CHOICES, SPARSE * policy.inputs.layout.width):
        return False
    layers = (module for module in policy.modules() if isinstance(module, torch.nn.Linear))
    return any(layer.in_features * layer.out_features > WIDE_LAYER for layer in layers)


def thread_count(threads: int | None, policy: Policy) -> int:
    """`threads` if it is given. Otherwise one for a small policy, and torch's own setting for a large one."""
    return threads or (torch.get_num_threads() if _is_large(policy) else 1)


@contextmanager
def torch_threads(threads: int | None, policy: Policy) -> Iterator[None]:
    """Let torch use `thread_count` inside the block, and leave the user's setting as it was."""
    before, threads = torch.get_num_threads(), thread_count(threads, policy)
    if threads != before:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)


def has_bf16(device: torch.device | str) -> bool:
    """Whether it multiplies bfloat16 in hardware. Elsewhere torch imitates that, more slowly than float32."""
    kind = torch.device(device).type
    if kind == "cpu":
        return any(map(torch.cpu.get_capabilities().get, BF16_FEATURES))
    return kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
