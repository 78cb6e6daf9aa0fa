"""The checks that need no script: of an env, of a memory cell and of an algorithm."""
