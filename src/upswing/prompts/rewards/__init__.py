"""From a set of examples to its reward: the prompt, the answer in the reply, its score, and what that cost."""
