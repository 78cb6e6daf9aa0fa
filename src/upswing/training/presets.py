"""Tuned settings for the built-in tasks, games and families of standard tasks that the recipe does not match."""

from dataclasses import dataclass, field, replace

from upswing.base.overrides import overlay, settings
from upswing.envs.families import catalog as families
from upswing.nn.network import CommNet, GTrXL, Network
from upswing.objectives import AWR, PPO, Objective

DEFAULT_TASK = "upswing/StatelessCartPole-v0"
FINE_TUNING_KL = 0.05


@dataclass(frozen=True)
class Preset:
    """What a task needs. A user's objective and network are laid over it, and change only what they name."""

    objective: Objective = field(default_factory=PPO)
    network: Network = field(default_factory=Network)
    num_envs: int = 16
    rollout_steps: int | None = None
    steps: int = 200_000
    comm: CommNet = field(default_factory=CommNet)  # What `--comm` turns on,
    gtrxl: GTrXL = field(default_factory=GTrXL)  # and what `--memory gtrxl` does.

    @property
    def is_tuned(self) -> bool:
        """If not, it leaves PPO's settings to the recipe."""
        return self.objective != PPO()

    def objective_for(self, given: Objective | None) -> Objective:
        if given is None:
            return self.objective
        if isinstance(given, type(self.objective)):
            return overlay(given, self.objective)
        # Passes that PPO's clip makes safe would wreck an objective that has none.
        return overlay(given, self.objective, without=("epochs",))

    def network_for(self, given: Network | None) -> Network:
        if given is None:
            return self.network
        if given.comm:
            given = given.with_settings(comm=overlay(given.comm, self.comm))
        if given.gtrxl:
            given = given.with_settings(memory=overlay(given.gtrxl, self.gtrxl))
        return given.over(self.network)

    def rollout_steps_for(self, objective: Objective) -> int:
        """Its own go with its kind of objective. Another kind brings its own default."""
        usual = objective.default_rollout_steps
        is_alike = isinstance(objective, type(self.objective)) and usual == self.objective.default_rollout_steps
        return (self.rollout_steps or usual) if is_alike else usual

    def careful(self) -> "Preset":
        """For a policy that has a skill to lose, and whose noise may be so small that a usual step would lose it."""
        return replace(self, objective=self.objective.with_settings(max_kl=FINE_TUNING_KL))

    def starting_from(self, network: Network) -> "Preset":
        network = network.with_settings(initial_std=None)
        return replace(
            self.careful(), network=network, comm=network.comm or self.comm, gtrxl=network.gtrxl or self.gtrxl
        )

    def describe(self, objective: Objective, network: Network) -> str:
        """Those of its settings that are in use and are not the defaults, such as `lr=0.002, memory=gru`."""
        parts = []
        for own, used in ((self.objective, objective), (self.network, network)):
            defaults = settings(type(own)())
            for name, value in settings(own).items():
                if value != defaults[name] and value == getattr(used, name, None):
                    parts.append(f"{name}={value}")
        return ", ".join(parts)


SMALL_LSTM = Network(hidden=(64,), memory="lstm", shared=True)


# With a lower gamma, cars avoid collisions by never moving. Collisions come to be rare, and without the pull towards
# uniform choices a wrong one would by then be too certain to be unlearnt. Attention is not learnt in time by Adam.
JUNCTION = Preset(
    PPO(
        lr=8e-3,
        lam=0.7,
        epochs=1,
        minibatches=4,
        optimizer="soap",
        value_weight=0.3,
        entropy_weight=0.05,
        entropy_schedule="linear",
        uniform_weight=0.04,
        anneal_to=0,
    ),
    Network(hidden=(128,), activation="relu", memory_size=32, shared=True),
    num_envs=128,
    rollout_steps=16,
    steps=7_000_000,
    comm=CommNet(hops=1),
)


# For any turn-based game. A falling entropy bonus and the magnet keep self-play from circling.
GAME = Preset(
    PPO(
        lr=2e-3,
        gamma=1.0,
        epochs=2,
        minibatches=4,
        entropy_weight=0.1,
        entropy_schedule="linear",
        anneal_to=0,
        magnet_weight=0.4,
        magnet_every=50,
    ),
    Network(hidden=(128, 128), activation="relu", normalize_observations=False),
    num_envs=64,
    rollout_steps=64,
    steps=1_000_000,
)

PRESETS = {
    # Nothing is hidden, so there is no magnet. The discount makes it take a win at once, and the entropy keeps it
    # meeting the positions that weak play leads to.
    "upswing/ConnectFour-v0": Preset(
        PPO(lr=4e-3, gamma=0.92, lam=0.6, epochs=1, entropy_weight=0.13, anneal_to=0),
        replace(GAME.network, shared=True),
        num_envs=256,
        rollout_steps=16,
        steps=10_000_000,
    ),
    # Under an entropy bonus the rare hands go unlearnt, and those are the ones that a best response seeks.
    "upswing/LeducPoker-v0": Preset(
        PPO(
            lr=2e-3,
            gamma=1.0,
            lam=0.8,
            epochs=1,
            minibatches=2,
            anneal_to=0,
            magnet_weight=0.2,
            magnet_every=500,
            uniform_weight=0.02,
        ),
        replace(GAME.network, hidden=(64, 64)),
        num_envs=512,
        rollout_steps=24,
        steps=100_000_000,
    ),
    "upswing/StatelessCartPole-v0": Preset(network=SMALL_LSTM, steps=300_000),
    "upswing/RepeatAfterMe-v0": Preset(network=SMALL_LSTM, steps=60_000),
    "upswing/RepeatInitialObs-v0": Preset(network=SMALL_LSTM, steps=100_000),
    "upswing/Levers-v0": Preset(
        # With less entropy at the start, some seeds settle at a score of 0.86.
        PPO(lr=3e-3, epochs=1, entropy_weight=0.15, entropy_schedule="linear", value_weight=0.05, anneal_to=0.02),
        Network(hidden=(64,), shared=True),
        num_envs=256,
        rollout_steps=8,
        steps=1_600_000,
        comm=CommNet(hops=4),
    ),
    # Blind cars that cannot talk need a policy that ends all but certain.
    "upswing/TrafficJunctionEasy-v0": replace(
        JUNCTION,
        objective=PPO(
            lr=4e-3,
            gamma=0.98,
            lam=0.5,
            epochs=1,
            minibatches=16,
            entropy_weight=0.2,
            entropy_schedule="linear",
            anneal_to=0.02,
        ),
        num_envs=64,
        steps=1_000_000,
        comm=CommNet(),
    ),
    "upswing/TrafficJunctionMedium-v0": JUNCTION,
    "upswing/TrafficJunctionHard-v0": JUNCTION,
}

FAMILY_PRESETS = {
    families.MUJOCO: Preset(steps=1_000_000),
    families.BOX2D: Preset(steps=1_000_000),
    families.MINIGRID: Preset(
        PPO(
            lr=2e-3,
            gamma=0.99,  # With 0.98, DoorKey-8x8 fails more often. With 0.995, MemoryS7 stalls at a coin's toss.
            epochs=4,
            entropy_weight=0.01,
            entropy_schedule="linear",
            anneal_to=0,
            # While rewards are rare their running size is tiny, and the critic's errors would swamp the shared trunk.
            normalize_returns=False,
            first_visit_bonus=0.025,
            uniform_weight=0.002,  # Or it may stop trying doors, and live on the bonus.
        ),
        Network((128,), "relu", "gru", shared=True),
        steps=1_000_000,
    ),
    families.MINATAR: Preset(
        # With less entropy and smaller steps, Breakout settles on a score of 6.
        PPO(lr=3e-3, lam=0.9, epochs=3, entropy_weight=0.05, entropy_schedule="linear", anneal_to=0),
        Network((), "relu", shared=True),
        num_envs=32,
        rollout_steps=64,
        steps=3_000_000,
    ),
    families.ATARI: Preset(
        PPO(lr=1e-3, lam=0.9, epochs=3, minibatches=8, entropy_weight=0.01, anneal_to=0),
        Network((), "relu", shared=True),
        rollout_steps=64,
        steps=10_000_000,
    ),
    families.POPGYM: Preset(
        network=Network(memory="auto"), steps=1_500_000, gtrxl=GTrXL(heads=4, window=104, qk_norm=True)
    ),
}


def preset_for(name: str | None, takes_turns: bool = False) -> Preset:
    """The preset of a built-in task or of a family, by the env's id or its `module:Class`; or else a general one."""
    if family := families.family_of(name):
        return FAMILY_PRESETS[family]
    return PRESETS.get((name or "").removeprefix("upswing:"), GAME if takes_turns else Preset())


def preset_for_data(name: str | None) -> Preset:
    """For an env's recorded episodes. The horizon is long, so that a good episode is told from one that ends badly."""
    return replace(preset_for(name), objective=AWR(gamma=0.997))
