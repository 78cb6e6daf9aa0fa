"""One operation of the watched program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.provenance import Node


@dataclass(slots=True)
class Call:
    """`inputs` has a node for each tensor among the arguments, in order."""

    op: str
    in_place: bool
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    inputs: tuple[Node, ...] = ()
    results: int = 0  # how many of its results are on the tape so far

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def tensors(self) -> list[Tensor]:
        return [value.detach() for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]
