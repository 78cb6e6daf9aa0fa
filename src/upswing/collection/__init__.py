"""Playing a batch of envs with a policy, for training and for evaluation."""
