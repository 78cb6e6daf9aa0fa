"""Compiles a Python env as it is written, by partial evaluation.

The `interpreter` walks the source with the live objects at hand. Whatever is constant is worked out at once, and the rest
is written down as LLVM instructions (`ir`). The env's objects live in a small heap of tagged cells, into which `heap`
copies them and back. `kinds` says what each cell may hold. It starts from what the objects hold now, and the walk is
repeated until no store adds anything. A path that cannot be compiled leaves the function, and Python plays that step.
"""
