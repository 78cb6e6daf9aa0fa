"""The rules of one watched run, and the ledger that they share."""

from collections.abc import Callable
from typing import Any

import torch

from upswing.doctor.ledger import Ledger
from upswing.doctor.report import Casebook
from upswing.doctor.rules import ENV_RULES, RULES
from upswing.doctor.rules.non_finite import inspect_adopted
from upswing.doctor.taps import EnvCall


class Panel:
    def __init__(self, casebook: Casebook) -> None:
        self.ledger = Ledger(inspect_adopted)
        self.rules = [rule(self.ledger, casebook) for rule in RULES]
        self._env_rules = [rule for rule in self.rules if isinstance(rule, ENV_RULES)]
        self.lapse: str | None = None  # why something could not be inspected

    def tell(self, event: str, *details: Any, **options: Any) -> None:
        for rule in self.rules:
            self.guarded(getattr(rule, event), *details, **options)

    def tell_env_call(self, call: EnvCall) -> None:
        for rule in self._env_rules:
            self.guarded(rule.env_call, call)

    def guarded(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A value that cannot be inspected, as under `vmap`, must not stop the user's program."""
        try:
            with torch._C.DisableTorchFunction():
                return action(*args, **kwargs)
        except Exception as lapse:
            return self.note(lapse)

    def note(self, lapse: Exception) -> None:
        self.lapse = self.lapse or f"{type(lapse).__name__}: {lapse}".splitlines()[0]
