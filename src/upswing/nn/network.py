"""The settings that shape a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from upswing.base.errors import ConfigError
from upswing.base.overrides import Overrides, overlay
from upswing.base.settings import option

EngineName = Literal["auto", "native", "torch"]
MemoryName = Literal["auto", "lru", "lstm", "gru", "mingru", "rnn", "gtrxl"]
Activation = Literal["tanh", "relu"]
ImageForm = Literal["fitted", "strided"]
MOST_ATTENDED = 64
# What a network had where its run does not say.
UNRECORDED = {"image_form": "strided", "normalize_encoder": False, "world_gain": 1.0}
UNRECORDED_COMM = {"attention": False, "bypass": False}


@dataclass(frozen=True)
class GTrXL(Overrides):
    """A gated Transformer-XL as the memory. Its width is the network's `memory_size`."""

    layers: int = option(1, "Blocks of attention and feed-forward layers.", at_least=1)
    heads: int = option(2, "Attention heads; they must divide memory_size.", at_least=1)
    window: int = option(100, "Earlier steps that each block attends to.", at_least=1)
    feedforward: int = option(64, "The width inside each block's feed-forward layer.", at_least=1)
    gate_bias: float = option(2.0, "How firmly each gate starts by passing its input through.")
    qk_norm: bool = option(False, "Normalise queries and keys, so that attention cannot settle early on noise.")


@dataclass(frozen=True)
class CommNet(Overrides):
    """Messages between a team's agents, within one env step. Its width is the network's `memory_size`."""

    hops: int = option(2, "Rounds of messages in each env step.", at_least=1)
    skip: bool = option(True, "Give every hop the agent's own input as well.")
    layers: int = option(1, "Dense layers in each hop.", at_least=1)
    nonlinearity: Literal["tanh", "relu", "none"] = option("tanh", "What follows each of its dense layers.")
    encoder: Literal["identity", "linear"] = option("identity", "How a hidden state becomes a message.")
    decoder: Literal["identity", "linear", "nonlinear"] = option("identity", "How what was heard is read.")
    share_hops: bool = option(True, "Use the same weights in every hop.")
    share_agents: bool = option(True, "Use the same weights for every agent.")
    fully_connected: bool = option(False, "The baseline with weights per agent and a message per receiver.")
    symbols: int = option(0, "Say one of this many symbols, learnt by REINFORCE; 0 sends vectors.", at_least=0)
    range: float | None = option(None, "Hear only agents this near, by each one's info['position'].", at_least=0)
    neighbours: bool = option(False, "Hear only the agents that the env lists in info['neighbours'].")
    attention: bool | None = option(
        None, "Learn whom to hear, in place of the paper's mean. A trainer does so for vectors among up to 64 agents."
    )
    bypass: bool = option(True, "Without a memory, the heads also read the hops' input, so messages only add to it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.symbols == 1:
            raise ConfigError("CommNet.symbols must be at least 2, since one symbol says nothing, or 0 for vectors.")
        if self.symbols and self.fully_connected:
            raise ConfigError("CommNet cannot have both symbols and fully_connected, which sends vectors. Drop one.")
        if self.attention and (self.symbols or self.fully_connected):
            raise ConfigError("CommNet's attention goes with neither symbols nor fully_connected. Drop one.")

    def among(self, agents: int) -> "CommNet":
        """With `attention` decided. It costs the square of their number, and its keys would say more than symbols."""
        suits = agents <= MOST_ATTENDED and not (self.symbols or self.fully_connected)
        return self.with_settings(attention=suits) if self.attention is None else self


@dataclass(frozen=True)
class Entities(Overrides):
    """Reads `obs[key]` as a set: a Box `[rows, features]` that is padded with zeros, or a Sequence of a Box."""

    key: str | int | None = option(None, "Its key in the observation; outer/inner is nested, and None is the whole.")
    pointer: bool = option(False, "The action picks one of the rows.")
    present: str | int | None = option(None, "The key of a flag for each row, where zeros do not mean padding.")
    size: int = option(32, "The width of the layers that read each row.", at_least=1)
    most: int | None = option(None, "The most rows of a Sequence that no pointer bounds; 64 by default.", at_least=1)


@dataclass(frozen=True)
class Network(Overrides):
    """The policy: an encoder, dense layers, then memory and communication, and the two heads.

    It changes only the settings that it names. The others come from the task's preset, or else from the recipe.
    """

    hidden: tuple[int, ...] = option((64, 64), "Widths of the dense layers before the memory.", at_least=1)
    activation: Activation = option("tanh", "What follows each dense layer.")
    memory: MemoryName | GTrXL | Callable[[int], Any] | None = option(None, "What carries the past.")
    memory_size: int = option(64, "The width of the memory and of a team's messages.", at_least=1)
    shared: bool = option(False, "Give the actor and the critic one trunk.")
    comm: CommNet | None = option(None, "Let a team's agents talk.")
    encoder: Callable[[Any], Any] | None = option(None, "Makes your own module from the observation space.")
    previous_action: bool = option(False, "Add the previous action to the inputs.")
    previous_reward: bool = option(False, "Add the previous reward to the inputs.")
    normalize_observations: bool = option(True, "Centre and scale real-valued inputs by running statistics.")
    agent_ids: bool = option(False, "In a team or a game, tell each agent which one it is.")
    central_critic: bool = option(False, "Give the critic its own trunk, and the env's state or all observations.")
    initial_std: float | None = option(
        1.0, "The first noise in real actions, for a Box from -1 to 1. With init_from, None keeps that run's.", above=0
    )
    image_form: ImageForm = option("fitted", "How images are read. A run that does not say has the strided form.")
    normalize_encoder: bool = option(True, "Also normalise badly scaled numbers where your encoder first weighs them.")
    critic_hidden: tuple[int, ...] | None = option(None, "The critic's own widths, in place of hidden.", at_least=1)
    critic_activation: Activation | None = option(None, "The critic's own activation.")
    soft_clip: bool = option(False, "Squash normalised inputs smoothly, so that a rare one cannot swamp the rest.")
    entities: Entities | None = option(None, "Read a part of the observation as a set of rows.")
    head: Callable[[int, Any], Any] | None = option(None, "Makes your own action head from a size and the space.")
    pairs: bool = option(False, "Draw the second of two choices given the first; by default if the mask is of pairs.")
    world_gain: float = option(0.2, "What a central critic's view of the whole env is scaled by.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (gtrxl := self.gtrxl) and self.memory_size % gtrxl.heads:
            raise ConfigError(f"GTrXL's {gtrxl.heads} heads must divide memory_size, which is {self.memory_size}.")

    @property
    def gtrxl(self) -> GTrXL | None:
        """The GTrXL settings, if that is the memory."""
        if isinstance(self.memory, GTrXL):
            return self.memory
        return GTrXL() if self.memory == "gtrxl" else None

    @property
    def of_critic(self) -> "Network":
        """The settings of a trunk that is the critic's alone."""
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        return self.with_settings(hidden=hidden, activation=self.critic_activation or self.activation)

    def over(self, base: "Network") -> "Network":
        """With the settings of `base` for all that it does not name, those of a GTrXL included."""
        return overlay(self.with_settings(memory=self.gtrxl) if self.gtrxl and base.gtrxl else self, base)
