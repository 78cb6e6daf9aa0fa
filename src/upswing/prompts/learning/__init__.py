"""The policy that picks examples, and how it is trained."""
