"""Two ways to run a task's loops: compiled into a program, or at once in plain Python."""

import functools
import warnings
from typing import Any, Protocol

import numba
from numba.core.errors import NumbaError, NumbaPerformanceWarning, UnsupportedBytecodeError

from upswing.base.errors import EnvError
from upswing.compiler.kernels.jit import Kernel
from upswing.compiler.program import PerStep, Program
from upswing.envs.tasks import errors as slips
from upswing.envs.tasks.loops import Function
from upswing.envs.tasks.rules import Rules
from upswing.envs.tasks.snapshot import Snapshot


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
            with warnings.catch_warnings(action="ignore", category=NumbaPerformanceWarning):
                self.program.add(_compiled_loop(around, kernel), *arguments)
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise self._explain(error, role, kernel) from None
        if not kernel.cacheable and isinstance(result := _result_of(kernel), numba.types.BaseTuple):
            are_flags = [isinstance(value, numba.types.Boolean) for value in result]
            slips.check_order(are_flags, kernel.function, self._task.FORMS[role])

    def _explain(self, error: Exception, role: str, kernel: Kernel) -> EnvError:
        if named := slips.uncompilable(error, self._snapshots[role].codes):
            return named
        form, result = self._task.FORMS[role], _result_of(kernel)
        if result is not None and form.returns:  # The function is sound, so it is the loop that cannot take its result.
            return slips.wrong_result(kernel.function, role, form, _describe(result))
        return slips.uncompilable_somewhere(error, kernel.function)


class Plainly:
    """Makes each call at once, for step t. `errors` gets whatever the task's functions raise, with their roles."""

    def __init__(self, task: Rules, t: int) -> None:
        self._task, self._t = task, t
        self.errors: list[tuple[str, Exception]] = []

    def add(self, call: Kernel, *arguments: Any) -> None:
        call.function(*map(self._now, arguments))

    def loop(self, around: Function, role: str, *arguments: Any) -> None:
        function = self._task.functions[role]

        def watched(*given: Any) -> Any:
            try:
                result = slips.plain(function)(*given)
                return slips.pair(result, function, self._task.FORMS[role]) if role == "step" else result
            except Exception as error:
                self.errors.append((role, error))
                raise

        around(watched)(*map(self._now, arguments))

    def _now(self, argument: Any) -> Any:
        return argument.array[self._t] if isinstance(argument, PerStep) else argument


@functools.cache
def _compiled_loop(around: Function, kernel: Kernel) -> Kernel:
    return Kernel(around(kernel), _nrt=True)


def _result_of(kernel: Kernel) -> Any:
    """The Numba type of what a kernel returns, or None if it has not compiled."""
    compiled = numba.typeof(kernel).dispatcher.nopython_signatures
    return compiled[-1].return_type if compiled else None


def _describe(kind: Any) -> str:
    """A Numba type, in a Python programmer's words."""
    if isinstance(kind, numba.types.BaseTuple):
        return f"{len(kind)} values, ({', '.join(map(_describe, kind))})"
    if isinstance(kind, numba.types.Optional):
        return "None on some paths"
    return (
        "an array" if isinstance(kind, numba.types.Array) else str(numba.types.unliteral(kind)).replace("none", "None")
    )
