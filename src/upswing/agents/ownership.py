"""Spares an agent's engine the look for changes in those parts of a policy that nothing else can reach."""

from contextlib import ExitStack

from torch import nn

from upswing.compiler.torch_frontend.passes import GLOBAL_HOOKS
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Mirror
from upswing.engines.interface import Engine
from upswing.nn.inputs import UserEncoder
from upswing.nn.policy import Policy
from upswing.nn.protocols import UserMemory


class Ownership:
    """While an agent `is_sole_owner` of its policy, only the user's own modules in it can change.

    Those are watched here. Once they have changed, or the policy is handed out, the engine watches all of it again.
    """

    def __init__(self, engine: Engine, is_sole_owner: bool) -> None:
        self._engine, self.is_sole_owner = engine, is_sole_owner
        self._promise: ExitStack | None = None
        self._watch: Watch | None = None
        if is_sole_owner and (modules := users_modules(engine.policy)):
            self._watch = Watch(tuple(modules))
            self._weights = Mirror([weight for module in modules for weight in module.parameters()])
            self._version = self._weights.version

    def may_have_changed(self) -> bool:
        """Call it before each use of the engine. Where it is true, an actor must `begin` anew."""
        if self.is_sole_owner and (any(GLOBAL_HOOKS) or (self._watch and self._has_changed(self._watch))):
            self.give_up()
        if self.is_sole_owner and self._promise is None:
            self._promise = ExitStack()
            self._promise.enter_context(self._engine.exclusive())
        return not self.is_sole_owner or self._watch is not None  # A user's modules may read any tensor.

    def lend(self) -> None:
        """The engine looks for itself until this is next asked."""
        if self._promise is not None:
            self._promise.close()
            self._promise = None

    def give_up(self) -> None:
        self.lend()
        self.is_sole_owner = False

    def _has_changed(self, watch: Watch) -> bool:
        if watch.has_changed():
            return True
        self._weights.pull()
        return self._weights.version != self._version


def users_modules(policy: Policy) -> list[nn.Module]:
    """Those that a user's factories made, and so may have kept."""
    encoders = [each.module for each in policy.modules() if isinstance(each, UserEncoder)]
    heads = [policy.action_head.module] if policy.network.head else []
    return encoders + heads + [each.cell for each in policy.modules() if isinstance(each, UserMemory)]
