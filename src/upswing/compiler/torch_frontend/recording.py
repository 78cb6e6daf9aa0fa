"""Runs torch code once, on real tensors, and writes down what it does as nodes.

Whatever a graph cannot hold raises `UnsupportedError` with the user's line, before it has had any effect.
"""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from upswing.base.sites import is_users, place_of
from upswing.compiler.graph.analysis import FLAG, WHOLE, Intervals, around
from upswing.compiler.graph.arrays import detach, reshape, select, total, unbroadcast, where
from upswing.compiler.graph.nodes import Delay, Fill, Leaf, Node, Pick, Place, View, apply, broadcast, walk
from upswing.compiler.graph.recurrence import over_time
from upswing.compiler.graph.windows import Window
from upswing.compiler.torch_frontend import integers
from upswing.compiler.torch_frontend.integers import EXACT, TOO_LARGE
from upswing.compiler.torch_frontend.rules import ARITHMETIC, RULES, UNLIKE_THEIR_PARTS, UnsupportedError
from upswing.compiler.torch_frontend.scan import LOOP, Step
from upswing.compiler.torch_frontend.storages import Storage, Storages, address, extent
from upswing.compiler.torch_frontend.substitutes import SUBSTITUTES, unrecordable

Tensors = tuple[Tensor, ...]

PLAIN = (0, 1, -1, math.inf, -math.inf)  # These are written into the code. Other numbers are data.
UNKNOWN = 2**40  # A bound past this comes from a number of which nothing is known, and not from a space.
ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
SHAPE_ONLY = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")} | {
    f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")
}
# These put the operand at this place into a result whose type may be another.
CASTING = {"_to_copy": 0, "copy": 1, "fill": -1, "masked_fill": -1, "scatter": -1, "constant_pad_nd": -1}
PLACEMENT = {"layout", "device", "pin_memory", "non_blocking", "memory_format"}  # Keywords that the result shows.
INDEXING = {"embedding", "gather", "index", "index_select", "scatter", "scatter_add"}
DTYPES = torch.float32, torch.bool, torch.int64, torch.int32
WHOLE_DTYPES = torch.int64, torch.int32


class Fault(NamedTuple):
    """What only a run can show at one of the user's lines: an index out of range, or a whole number too large."""

    is_inexact: bool
    place: str


class Recording(TorchDispatchMode):
    """Leaves are named `("weight", name)`, `("kept", k)` for `kept[k]`, and `("constant", k)` for `constants[k]`.

    `faults` counts the entries that have each fault.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.kept: list[Tensor] = []
        self.constants: list[np.ndarray] = []
        self.faults: dict[Fault, Node] = {}
        self._intervals = Intervals()
        self._storages, self._constant_leaves = Storages(), dict[Hashable, Leaf]()
        self._paused, self._decomposing, self._differentiated = False, "", set[Any]()
        self._refusal: UnsupportedError | None = None
        self._functions = _Functions(self)
        for name, weight in weights.items():
            self._keep(weight, ("weight", name))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import torch's compiler, which takes over a second.

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = LOOP.set(self._loop)
        try:
            with torch.inference_mode(False), torch.enable_grad(), self, self._functions:
                yield
        finally:
            LOOP.reset(loop)
            self._storages, self._differentiated = Storages(), set()  # They hold every tensor that was made.
            if self._refusal:  # Even if the user's code caught it.
                raise self._refusal from None

    def given(self, example: Tensor, node: Node) -> Tensor:
        """From now on `example`, which has memory of its own, stands for `node`."""
        if example.dtype not in (*DTYPES, torch.uint8, torch.float64):
            self.refuse(f"an input in {_name_of(example.dtype)}")
        if example.dtype in WHOLE_DTYPES:
            self._count(Fault(True, "given as an input"), apply("less_equal", EXACT, apply("abs", node)))
        return self._computed(example, node)

    def _computed(self, example: Tensor, node: Node) -> Tensor:
        if example.numel():
            self._storages.add(example, "computed", node)
        return example

    def result(self, tensor: Tensor) -> Node:
        waiting = [tensor.grad_fn]
        while waiting:
            if (step := waiting.pop()) is not None and step not in self._differentiated:
                if isinstance(step, torch.autograd.function.BackwardCFunction):
                    function = step._forward_cls
                    self.refuse(f"the autograd.Function {function.__name__}", place_of(function.forward))
                self._differentiated.add(step)
                waiting += [each for each, _ in step.next_functions]
        with self._pause():
            return self._read(tensor)

    def refuse(self, what: str, place: str | None = None) -> NoReturn:
        place = place or _place()
        self._refusal = self._refusal or UnsupportedError(f"{what} ({place})" if place else what)
        raise self._refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._paused:
            return func(*args, **kwargs)
        if func._can_decompose():  # As a rule autograd has done this. `reshape`, say, is then a view or a copy.
            with self:
                return func.decompose(*args, **kwargs)
        tensors = [each for each in _flattened([*args, *kwargs.values()]) if isinstance(each, Tensor) and each.numel()]
        if name == "lift_fresh" and tensors:
            self._storages.add(tensors[0], "constant")
        storages = [] if name in SHAPE_ONLY else [self._storage(each) for each in tensors]
        if func.is_view or name in ALIASES or torch.Tag.inplace_view in func.tags:
            if func._overloadname == "dtype" or name in ("set_", "resize_"):
                self.refuse(f"the operation {name} on a tensor's memory")
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and name not in RULES:
            self.refuse(f"the random operation {name}")
        if "out" in kwargs:
            self.refuse(f"{name} with out=")
        writes = name.endswith("_") and bool(args[0].numel())
        if writes and storages[0].origin == "kept":
            self.refuse(f"{name}, which changes a tensor that outlives the call")
        if all(storage.origin == "constant" for storage in storages):
            return self._constant_result(func(*args, **kwargs), name)
        if name.removesuffix("_") not in RULES:
            return self._decomposed(func, args, kwargs)
        return self._record(func, args, kwargs, writes)

    def _record(self, func: Any, args: Any, kwargs: Any, writes: bool) -> Any:
        name, began = func.overloadpacket.__name__.removesuffix("_"), Fill(0).serial
        given = [self._argument(each, name) for each in (args[:1] if name == "index" else args)]
        options = {key: self._argument(each, name) for key, each in kwargs.items() if key not in PLACEMENT}
        if name == "index":
            given.append([self._index(each, size) for each, size in zip(args[1], args[0].shape, strict=False)])
        if writes:
            self._prepare_write(args[0], name)
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        if not results[0].numel():
            return result
        self._check_types(name, results[0], _flattened([*args, *kwargs.values()]))
        if options.pop("dtype", None) and name not in CASTING:  # A reduction converts first.
            given[0] = self._converted(given[0], args[0], results[0].dtype)
        nodes = self._applied(name, given, options)
        if name in CASTING:
            nodes = self._converted(nodes, args[CASTING[name]], result.dtype)
        elif results[0].dtype in WHOLE_DTYPES and name not in integers.CHOOSING:
            nodes = self._kept_exact(nodes, name, given, options)
        elif results[0].dtype == torch.bool and name in integers.GROWING:
            nodes = apply("unequal", nodes, 0)
        for tensor, node in zip(results, [nodes] if isinstance(nodes, Node) else nodes, strict=True):
            if node is not None:
                self._store(tensor, node, name, writes)
            elif tensor is not None and tensor.numel():
                self._storages.add(tensor, "unknown")
        if name in INDEXING and (name == "embedding" or _place(users_only=True)):
            self._watch_indexes(nodes, began)
        return result

    def _check_types(self, name: str, result: Tensor, operands: Sequence[Any]) -> None:
        if not result.is_cpu:
            self.refuse(f"on the device {result.device}")
        dtypes = [result.dtype]
        if name not in ("_to_copy", "copy") or result.dtype != torch.float32:
            # torch computes in the widest type among them, though a single number takes that of the result.
            floats = (each for each in operands if isinstance(each, Tensor) and each.is_floating_point())
            dtypes += [each.dtype for each in floats if each.ndim or result.dtype != torch.float32]
        for dtype in dtypes:
            if dtype not in DTYPES:
                self.refuse(f"{name} in {_name_of(dtype)}")
        if name in INDEXING and max(operands[0].shape, default=0) > EXACT:
            self.refuse(TOO_LARGE)

    def _applied(self, name: str, given: Sequence[Any], options: Mapping[str, Any]) -> Any:
        try:
            return RULES[name](*given, **options)
        except UnsupportedError as error:
            self.refuse(error.what)
        except (TypeError, LookupError, ZeroDivisionError):  # A keyword or a shape that the rule does not know.
            self.refuse(f"{name} with {', '.join(f'{key}=' for key in options) or 'these arguments'}")

    def _converted(self, node: Node, source: Any, dtype: torch.dtype) -> Node:
        """`node`, which holds `source`, a tensor or a number, as `dtype` holds it."""
        before = torch.float32 if isinstance(source, float) else getattr(source, "dtype", None)
        if dtype.is_floating_point or dtype == before:
            return node
        if dtype == torch.bool:
            return apply("unequal", node, 0)
        if before is None or not before.is_floating_point:
            if (before, dtype) == (torch.int64, torch.int32):
                self._require_exact(apply("abs", node))
            return node
        if not _place(users_only=True):  # Ours are only ever choices and flags.
            return apply("trunc", node)
        if self._intervals.of(node).reach < EXACT:
            return integers.unsigned_zero(apply("trunc", node))
        return integers.unsigned_zero(integers.truncated(node, dtype))

    def _kept_exact(self, result: Node, name: str, given: Sequence[Any], options: Mapping[str, Any]) -> Node:
        if (extent := integers.extent_of(name, given, options)) is None:
            self.refuse(f"{name} on whole numbers")
        self._require_exact(extent)
        if name in integers.DIVIDING:
            low, high, _ = self._intervals.of(given[1])
            if low <= 0 <= high:  # torch raises an error for it.
                self._require_exact(where(given[1], 0, math.inf))
        if self._intervals.of(result).reach > WHOLE.reach:
            self._intervals.declare(result, WHOLE)
        return result if name in ("add", "sub", "sum", "cumsum") else integers.unsigned_zero(result)

    def _require_exact(self, extent: Node) -> None:
        """Prove that `extent` stays under `EXACT`, or else have every run look."""
        reach = self._intervals.of(extent).reach
        if EXACT <= reach < UNKNOWN:
            self.refuse(TOO_LARGE)
        if reach >= UNKNOWN and (place := _place(users_only=True)):
            self._count(Fault(True, place), apply("less_equal", EXACT, extent))

    def _count(self, fault: Fault, flags: Node) -> None:
        self.faults[fault] = total(unbroadcast(flags)) + self.faults.get(fault, 0)

    def _store(self, tensor: Tensor, node: Node, name: str, writes: bool) -> None:
        # A rule may differ from torch in axes of one entry, as for a 0-d index, but in nothing else.
        if [size for size in node.shape if size != 1] != [size for size in tensor.shape if size != 1]:
            self.refuse(f"{name} with these arguments")
        if writes:
            self._storage(tensor).write(tensor, reshape(node, tensor.shape))
        else:
            self._computed(tensor, reshape(node, tensor.shape))

    def _argument(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            if name.startswith("bitwise") and value.dtype != torch.bool:
                self.refuse("bitwise operations on whole numbers")
            return self._read(value)
        if isinstance(value, list | tuple):
            return [self._argument(each, name) for each in value]
        return self._constant(np.array(value)) if name in ARITHMETIC and isinstance(value, int | float) else value

    def _index(self, index: Tensor | None, size: int) -> Node | range | None:
        if index is None:
            return None
        if index.dtype in (torch.bool, torch.uint8):
            self.refuse("indexing by a mask, whose result's size depends on the data")
        is_constant = index.numel() and self._storage(index).origin == "constant"
        return range(size) if is_constant and index.tolist() == list(range(size)) else self._read(index)

    def _read(self, tensor: Tensor) -> Node:
        if not tensor.numel():
            return Fill(0, tuple(tensor.shape))
        if (storage := self._storage(tensor)).origin == "constant":
            return self._constant(tensor.numpy(force=True))
        if storage.origin == "unknown":
            self.refuse("a further result of an operation, such as a pool's indexes")
        is_tracked = self._decomposing or (tensor.requires_grad and torch.is_grad_enabled())
        node = storage.read(tensor) if is_tracked else detach(storage.read(tensor))
        if tensor.dtype == torch.bool and not isinstance(node, Fill):
            self._intervals.declare(node, FLAG)
        return node

    def _prepare_write(self, tensor: Tensor, name: str) -> None:
        if (storage := self._storage(tensor)).origin == "constant":
            storage.write(storage.tensor, self._read(storage.tensor))
            storage.origin = "computed"
        elif storage.read(tensor).learns and not self._read(tensor).learns:
            self.refuse(f"{name}_ behind autograd's back")

    def _constant(self, value: np.ndarray) -> Node:
        if value.dtype.kind in "iu" and around(value).reach > EXACT:
            self.refuse(TOO_LARGE)
        shape, first = value.shape, value.flat[0]
        if (value == first).all():
            value = np.array(first)
            if first in PLAIN:
                return Fill(first, shape)
        with np.errstate(over="ignore"):
            value = np.array(value, np.float32, order="C")
        if (key := (value.shape, value.tobytes())) not in self._constant_leaves:
            self._constant_leaves[key] = Leaf(("constant", len(self.constants)), value.shape, steady=True)
            self._intervals.declare(self._constant_leaves[key], around(value))
            self.constants.append(value)
        return broadcast(self._constant_leaves[key], shape)

    def _constant_result(self, result: Any, name: str) -> Any:
        for tensor in _flattened([result]):
            if isinstance(tensor, Tensor) and tensor.numel() and not self._storages.find(tensor):
                self._storages.add(tensor.zero_() if "empty" in name else tensor, "constant")
        return result

    def _storage(self, tensor: Tensor) -> Storage:
        if tensor.layout != torch.strided or type(tensor) not in (Tensor, nn.Parameter):
            self.refuse(f"a {type(tensor).__name__} of layout {tensor.layout}")
        if found := self._storages.find(tensor):
            return found
        if tensor.requires_grad:
            self.refuse("a tensor that asks for a gradient and is none of the policy's parameters")
        if not Window.of(zip(tensor.shape, tensor.stride(), strict=True)).covers(extent(tensor)):
            tensor = tensor.as_strided((extent(tensor),), (1,))
        self.kept.append(tensor)
        return self._keep(tensor, ("kept", len(self.kept) - 1))

    def _keep(self, tensor: Tensor, name: Hashable) -> Storage:
        leaf = Leaf(name, tuple(tensor.shape), learns=tensor.requires_grad, steady=True)
        if not tensor.is_floating_point():
            if (bounds := integers.rough_bounds(tensor)).reach > EXACT:
                self.refuse(TOO_LARGE)
            self._intervals.declare(leaf, bounds)
        return self._storages.add(tensor, "kept", leaf)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, before = func.overloadpacket.__name__, self._decomposing
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            self.refuse("code that depends on a tensor's value, as `if`, `assert` and `.item()` do")
        parts = decomposition_table.get(func)
        is_unlike = name.removesuffix("_") in UNLIKE_THEIR_PARTS
        if parts is None or is_unlike or torch.Tag.dynamic_output_shape in func.tags or name == before:
            self.refuse(f"the operation {before or name}")

        # Autograd does not see the parts, so the arguments' nodes say where gradients go.
        def stand_in(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return [stand_in(part) for part in each]
            if not isinstance(each, Tensor) or not each.numel() or self._storage(each).origin == "constant":
                return each
            return self._computed(each.detach().clone(), self._read(each))

        args = [args[0], *stand_in(args[1:])] if name.endswith("_") else stand_in(args)
        kwargs, self._decomposing = {key: stand_in(each) for key, each in kwargs.items()}, before or name
        try:
            with self:
                return parts(*args, **kwargs)
        finally:
            self._decomposing = before

    def _watch_indexes(self, result: Node, began: int) -> None:
        place = _place() or "the policy"
        for node in (node for node in walk([result]) if node.serial > began):
            for at, _, limit in _picks(node):
                outside = apply("or", unbroadcast(at) < 0, unbroadcast(at) > limit - 1)
                self._count(Fault(False, place), outside)

    def _loop(self, step: Step, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """What `scan.scan` does while recording: one step, which then stands for all."""
        steps, outer_faults, self.faults = len(inputs[0]), self.faults, {}
        firsts = zip(map(self.result, state), state, strict=True)
        delays = [Delay(first, steps, learns=part.is_floating_point()) for first, part in firsts]
        sequences = [*map(self.result, inputs), *delays]
        now = [Leaf(None, each.shape[1:], learns=each.learns) for each in sequences]
        with self._pause():
            examples = [
                self._computed(each.detach().requires_grad_(leaf.learns).clone(), leaf)
                for each, leaf in zip([*(each[0] for each in inputs), *state], now, strict=True)
            ]
        outputs, state = step(tuple(examples[: len(inputs)]), tuple(examples[len(inputs) :]))

        results = [*map(self.result, (*outputs, *state)), *self.faults.values()]
        timed = iter(over_time(results, dict(zip(now, sequences, strict=True)), steps))
        with self._pause():
            outputs = tuple([self._computed(torch.stack([each] * steps), next(timed)) for each in outputs])
            for delay in delays:
                delay.source = next(timed)
            lasts = zip(state, delays, strict=True)
            state = tuple([self._computed(part.clone(), select(delay.source, -1)) for part, delay in lasts])
        self.faults = outer_faults | {at: total(next(timed)) + outer_faults.get(at, 0) for at in self.faults}
        return outputs, state

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def sees(self, tensors: Sequence[Any]) -> bool:
        """Whether any of them is a tensor whose values may differ the next time."""
        found = (each for each in _flattened(tensors) if isinstance(each, Tensor) and each.numel() and address(each))
        return not self._paused and any(
            getattr(self._storages.find(each), "origin", "") != "constant" for each in found
        )


class _Functions(TorchFunctionMode):
    """Meets the calls that never reach torch's dispatcher, or reach it in a form that cannot be recorded."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (what := unrecordable(func, args)) and self._recording.sees(args):
            self._recording.refuse(what)
        return SUBSTITUTES.get(func, func)(*args, **kwargs or {})


def _picks(node: Node) -> Sequence[Pick]:
    if isinstance(node, Place):
        return [pick for piece in node.pieces for pick in piece.picks]
    return node.picks if isinstance(node, View) else ()


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _flattened(values: Sequence[Any]) -> list[Any]:
    return [part for each in values for part in (_flattened(each) if isinstance(each, list | tuple) else [each])]


def _place(*, users_only: bool = False) -> str | None:
    """The innermost of the user's lines under the policy or the loss, or else the layer of torch's that is running."""
    frame, layer = sys._getframe(), None
    while frame.f_back and frame.f_globals.get("__name__") != "upswing.compiler.torch_frontend.passes":
        if is_users(frame.f_globals.get("__name__")):
            return place_of(frame)
        if isinstance(module := frame.f_locals.get("self"), nn.Module) and not users_only:
            layer = layer or f"in a {type(module).__name__}"
        frame = frame.f_back
    return layer
