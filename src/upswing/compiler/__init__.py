"""Turns a user's code into machine code: a front end records a graph, and `codegen` makes a `Program` of it."""
