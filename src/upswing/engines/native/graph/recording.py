"""Runs torch code once, on real tensors, and writes down what it does as nodes.

Whatever a graph cannot hold raises `UnsupportedError` with the user's line, before it has had any effect.
"""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from upswing.base.sites import is_users, place_of
from upswing.engines.native.graph.arrays import detach, select, total, unbroadcast
from upswing.engines.native.graph.nodes import Delay, Fill, Leaf, Node, Place, View, apply, broadcast, walk
from upswing.engines.native.graph.recurrence import over_time
from upswing.engines.native.graph.rules import ARITHMETIC, RULES, UnsupportedError
from upswing.engines.native.graph.storages import Storage, Storages, address, extent
from upswing.engines.native.graph.substitutes import SUBSTITUTES, unrecordable
from upswing.engines.native.graph.windows import Window
from upswing.nn.loops import LOOP, Step

Tensors = tuple[Tensor, ...]

PLAIN = (0, 1, -1, math.inf, -math.inf)  # These are written into the code. Other numbers are data.
EXACT = 2**24  # float32 holds every whole number up to here.
ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
SHAPE_ONLY = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")} | {
    f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")
}
CONVERSIONS = {"_to_copy", "copy", "fill", "add"}  # Their results may need rounding to the type that holds them.
INDEXING = {"embedding", "gather", "index", "index_select", "scatter", "scatter_add"}
DTYPES = torch.float32, torch.bool, torch.int64, torch.int32


class Recording(TorchDispatchMode):
    """Leaves are named `("weight", name)`, `("kept", k)` for `kept[k]`, and `("constant", k)` for `constants[k]`.

    `faults` counts, for each of the user's lines that looks something up, the indexes that torch would refuse.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.kept: list[Tensor] = []
        self.constants: list[np.ndarray] = []
        self.faults: dict[str, Node] = {}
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
        options = {key: self._argument(each, name) for key, each in kwargs.items()}
        if name == "index":
            given.append([self._index(each, size) for each, size in zip(args[1], args[0].shape, strict=False)])
        if writes:
            self._prepare_write(args[0], name)
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        if not results[0].numel():
            return result
        try:
            nodes = RULES[name](*given, **options)
        except UnsupportedError as error:
            self.refuse(error.what)
        for tensor, node in zip(results, [nodes] if isinstance(nodes, Node) else nodes, strict=True):
            if node is not None:
                self._store(tensor, node, name, args, writes)
            elif tensor is not None and tensor.numel():
                self._storages.add(tensor, "unknown")
        if name in INDEXING and (name == "embedding" or _place(users_only=True)):
            self._watch_indexes(nodes, began)
        return result

    def _store(self, tensor: Tensor, node: Node, name: str, args: Any, writes: bool) -> None:
        if tensor.dtype not in DTYPES:
            self.refuse(f"{name} in {str(tensor.dtype).removeprefix('torch.')}")
        if name == "bitwise_not" and tensor.dtype != torch.bool:
            self.refuse("bitwise operations on whole numbers")
        source = args[name != "_to_copy"] if name in CONVERSIONS else tensor
        if tensor.dtype == torch.bool and name in CONVERSIONS:
            node = apply("unequal", node, 0)
        elif not tensor.is_floating_point() and torch.as_tensor(source).is_floating_point():
            node = apply("trunc", node)
        if writes:
            self._storage(tensor).write(tensor, broadcast(node, tuple(tensor.shape)))
        else:
            self.given(tensor, broadcast(node, tuple(tensor.shape)))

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
        if index.dtype == torch.bool:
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
        return storage.read(tensor) if is_tracked else detach(storage.read(tensor))

    def _prepare_write(self, tensor: Tensor, name: str) -> None:
        if (storage := self._storage(tensor)).origin == "constant":
            storage.write(storage.tensor, self._read(storage.tensor))
            storage.origin = "computed"
        elif storage.read(tensor).learns and not self._read(tensor).learns:
            self.refuse(f"{name}_ behind autograd's back")

    def _constant(self, value: np.ndarray) -> Node:
        if value.dtype.kind in "iu" and np.abs(value).max() > EXACT:
            self.refuse(f"whole numbers over {EXACT:,}")
        shape, first = value.shape, value.flat[0]
        if (value == first).all():
            value = np.array(first)
            if first in PLAIN:
                return Fill(first, shape)
        with np.errstate(over="ignore"):
            value = np.array(value, np.float32, order="C")
        if (key := (value.shape, value.tobytes())) not in self._constant_leaves:
            self._constant_leaves[key] = Leaf(("constant", len(self.constants)), value.shape, steady=True)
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
        if not tensor.is_floating_point():
            self._constant(np.array(tensor.long().abs().max().item()))
        self.kept.append(tensor)
        return self._keep(tensor, ("kept", len(self.kept) - 1))

    def _keep(self, tensor: Tensor, name: Hashable) -> Storage:
        leaf = Leaf(name, tuple(tensor.shape), learns=tensor.requires_grad, steady=True)
        return self._storages.add(tensor, "kept", leaf)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, before = func.overloadpacket.__name__, self._decomposing
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            self.refuse("code that depends on a tensor's value, as `if`, `assert` and `.item()` do")
        parts = decomposition_table.get(func)
        if parts is None or torch.Tag.dynamic_output_shape in func.tags or name == before:
            self.refuse(f"the operation {before or name}")

        # Autograd does not see the parts, so the arguments' nodes say where gradients go.
        def stand_in(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return [stand_in(part) for part in each]
            if not isinstance(each, Tensor) or not each.numel() or self._storage(each).origin == "constant":
                return each
            return self.given(each.detach().clone(), self._read(each))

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
            holders = node.pieces if isinstance(node, Place) else [node] if isinstance(node, View) else []
            for at, _, limit in (pick for holder in holders for pick in holder.picks):
                outside = apply("or", unbroadcast(at) < 0, unbroadcast(at) > limit - 1)
                self.faults[place] = total(outside) + self.faults.get(place, 0)

    def _loop(self, step: Step, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """What `nn.loops.scan` does while recording: one step, which then stands for all."""
        steps, outer_faults, self.faults = len(inputs[0]), self.faults, {}
        firsts = zip(map(self.result, state), state, strict=True)
        delays = [Delay(first, steps, learns=part.is_floating_point()) for first, part in firsts]
        sequences = [*map(self.result, inputs), *delays]
        now = [Leaf(None, each.shape[1:], learns=each.learns) for each in sequences]
        with self._pause():
            examples = [
                self.given(each.detach().requires_grad_(leaf.learns).clone(), leaf)
                for each, leaf in zip([*(each[0] for each in inputs), *state], now, strict=True)
            ]
        outputs, state = step(tuple(examples[: len(inputs)]), tuple(examples[len(inputs) :]))

        results = [*map(self.result, (*outputs, *state)), *self.faults.values()]
        timed = iter(over_time(results, dict(zip(now, sequences, strict=True)), steps))
        with self._pause():
            outputs = tuple([self.given(torch.stack([each] * steps), next(timed)) for each in outputs])
            for delay in delays:
                delay.source = next(timed)
            lasts = zip(state, delays, strict=True)
            state = tuple([self.given(part.clone(), select(delay.source, -1)) for part, delay in lasts])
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


def _flattened(values: Sequence[Any]) -> list[Any]:
    return [part for each in values for part in (_flattened(each) if isinstance(each, list | tuple) else [each])]


def _place(*, users_only: bool = False) -> str | None:
    """The innermost of the user's lines under the policy or the loss, or else the layer of torch's that is running."""
    frame, layer = sys._getframe(), None
    while frame.f_back and frame.f_globals.get("__name__") != "upswing.engines.native.passes":
        if is_users(frame.f_globals.get("__name__")):
            return place_of(frame)
        if isinstance(module := frame.f_locals.get("self"), nn.Module) and not users_only:
            layer = layer or f"in a {type(module).__name__}"
        frame = frame.f_back
    return layer
