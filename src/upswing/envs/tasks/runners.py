"""Two ways to run a task's loops: compiled into a program, or at once in plain Python."""

import functools
from typing import Any, Protocol

import numba
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from upswing.base.errors import EnvError
from upswing.envs.tasks import slips
from upswing.envs.tasks.loops import Function
from upswing.envs.tasks.rules import Rules
from upswing.envs.tasks.snapshot import Snapshot
from upswing.kernels.compile import Kernel
from upswing.kernels.program import PerStep, Program


class Runner(Protocol):
    def add(self, call: Kernel, *arguments: Any) -> None:
        """Call one of Upswing's kernels."""

    def loop(self, around: Function, role: str, *arguments: Any) -> None:
        """Call the loop that `around` makes of the task's function `role`."""


class Compiling:
    """Records the calls in `program`."""

    def __init__(self, task: Rules, snapshots: dict[str, Snapshot]) -> None:
        self.program, self._task, self._snapshots = Program(), task, snapshots

    def add(self, call: Kernel, *arguments: Any) -> None:
        self.program.add(call, *arguments)

    def loop(self, around: Function, role: str, *arguments: Any) -> None:
        kernel = self._snapshots[role].compiled()
        try:
            self.program.add(_compiled_loop(around, kernel), *arguments)
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise self._explain(error, role, kernel) from None

    def _explain(self, error: Exception, role: str, kernel: Kernel) -> EnvError:
        if named := slips.uncompilable(error, self._snapshots[role].codes):
            return named
        form, compiled = self._task.FORMS[role], numba.typeof(kernel).dispatcher.nopython_signatures
        if compiled and form.returns:  # The function is sound, so it is the loop that cannot take its result.
            return slips.wrong_result(kernel.function, role, form, _describe(compiled[-1].return_type))
        return slips.uncompilable_somewhere(error, kernel.function)


class Plainly:
    """Makes each call at once, for step t. `errors` gets whatever the task's functions raise, with their roles."""

    def __init__(self, task: Rules, t: int) -> None:
        self._task, self._t = task, t
        self.errors: list[tuple[str, Exception]] = []

    def add(self, call: Kernel, *arguments: Any) -> None:
        call.function(*map(self._now, arguments))

    def loop(self, around: Function, role: str, *arguments: Any) -> None:
        def watched(*given: Any) -> Any:
            try:
                return slips.plain(self._task.functions[role])(*given)
            except Exception as error:
                self.errors.append((role, error))
                raise

        around(watched)(*map(self._now, arguments))

    def _now(self, argument: Any) -> Any:
        return argument.array[self._t] if isinstance(argument, PerStep) else argument


@functools.cache
def _compiled_loop(around: Function, kernel: Kernel) -> Kernel:
    return Kernel(around(kernel), _nrt=True)


def _describe(kind: Any) -> str:
    """A Numba type, in a Python programmer's words."""
    if isinstance(kind, numba.types.BaseTuple):
        return f"{len(kind)} values, ({', '.join(map(_describe, kind))})"
    if isinstance(kind, numba.types.Optional):
        return "None on some paths"
    return (
        "an array" if isinstance(kind, numba.types.Array) else str(numba.types.unliteral(kind)).replace("none", "None")
    )
