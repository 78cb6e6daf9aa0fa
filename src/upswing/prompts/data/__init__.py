"""Solved examples and questions: what one is, how a file of them is read, and the pool that they form."""
