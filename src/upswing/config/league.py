"""The settings of a league."""

from dataclasses import dataclass

from upswing.base.errors import ConfigError
from upswing.config.fields import option, validate


@dataclass(frozen=True)
class League:
    """Some envs seat the policy against frozen earlier selves, the more often the more they win."""

    size: int = option(16, "The most frozen selves to keep; the one that wins least makes room.", at_least=2)
    every: int = option(10, "Updates between one frozen self and the next.", at_least=1)
    share: float = option(0.5, "The share of the envs that have a frozen opponent.", above=0, at_most=1)
    opponents: int | None = option(None, "Frozen selves in play at once; 2 by default, if size allows.", at_least=1)

    def __post_init__(self) -> None:
        validate(self)
        if self.opponents and self.opponents >= self.size:
            raise ConfigError(f"League.size must be over opponents, {self.opponents}, to leave room for the newest.")
