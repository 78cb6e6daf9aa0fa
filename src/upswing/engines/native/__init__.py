"""The `native` engine: it records what the policy and the loss do, and replays that as generated kernels."""
