"""Compiles a Python env as it is written, by partial evaluation. `compiling.py` is the way in.

`language` walks the source with the live objects at hand. Whatever is constant is worked out at once, and the rest is
written down as LLVM instructions by `emit`, `data` and `library`. The env's objects live in a small heap of tagged
cells. `state` says what each cell may hold: it starts from what the objects hold now, and the walk is repeated until no
store adds anything. A path that cannot be compiled leaves the function, and Python plays that step.
"""
