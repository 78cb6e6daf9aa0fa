"""Holds back Python's garbage collector, one full pass of which takes a tenth of a second once torch is loaded."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc() -> Iterator[None]:
    """For work that makes many small objects, over which the collector would go again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def long_lived() -> Iterator[None]:
    """For imports. What they make stays for good, so it joins the oldest generation with no pass over it."""
    with without_gc():
        yield
        if not gc.get_freeze_count():  # A program that froze its own objects wants them to stay so.
            gc.freeze()
            gc.unfreeze()
