"""A term added to PPO's loss: a penalty on large torques, which makes a pendulum's controller gentler."""

from dataclasses import dataclass

import upswing as up


@dataclass(frozen=True)
class CalmPPO(up.PPO):
    calm: float = 0.05

    def loss(self, samples):
        effort = samples.outputs.square().mean(-1)  # For a Box, the outputs are the mean actions.
        samples.log("effort", effort)
        return super().loss(samples) + self.calm * effort


if __name__ == "__main__":
    for calm in (0.0, 0.05):
        trainer = up.Trainer("upswing/Pendulum-v1", CalmPPO(gamma=0.9, calm=calm), seed=0)
        metrics = trainer.train(150_000)
        print(f"calm {calm}: return {metrics['return']:.0f}, effort {metrics['effort']:.2f}")
