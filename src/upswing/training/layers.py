"""Notices changes to a policy that training, or a saved run, could not follow."""

from torch import nn

from upswing.base.errors import ConfigError

ADVICE = "Change weights in place, as load_state_dict does by default, or give Network your own modules."


class SameLayers:
    """An optimizer trains the parameters that it was made with, and a saved run's layers come from its settings."""

    def __init__(self, policy: nn.Module) -> None:
        self._policy, self._weights, self._layers = policy, dict(policy.named_parameters()), _described(policy)
        self._forms = [(weight.dtype, weight.device) for weight in self._weights.values()]
        self._note_members()

    def require_trainable(self) -> None:
        for (name, weight), (dtype, device) in zip(self._weights.items(), self._forms, strict=True):
            if weight.dtype != dtype or weight.device != device:
                raise ConfigError(
                    f"The policy's {name} was {dtype} on {device}, and is now {weight.dtype} on {weight.device}. "
                    "Move it back to train on, or use a copy. Trainer takes device= and precision=."
                )
        if self._members() == self._noted:  # Much quicker than walking the modules.
            return
        now = dict(self._policy.named_parameters())
        for name in self._weights | now:
            if now.get(name) is not self._weights.get(name):
                raise ConfigError(
                    f"The policy's parameter {name} was replaced, added or removed after the trainer was made, and "
                    f"the optimizer cannot follow. {ADVICE}"
                )
        self._note_members()

    def require_savable(self) -> None:
        now = _described(self._policy)
        for name in self._layers | now:
            if (was := self._layers.get(name, "nothing")) != (found := now.get(name, "nothing")):
                raise ConfigError(
                    f"The policy has {found} at {name}, where its settings build {was}, so a saved run would load as "
                    f"another network. Put it back to save. {ADVICE}"
                )

    def _note_members(self) -> None:
        self._modules = list(self._policy.modules())  # Kept alive, so that nothing else can take their ids.
        self._tables = [table for module in self._modules for table in (module._modules, module._parameters)]
        self._noted = self._members()

    def _members(self) -> list[int]:
        return [id(member) for table in self._tables for member in table.values()]


def _described(policy: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in policy.named_modules(remove_duplicate=False)}
