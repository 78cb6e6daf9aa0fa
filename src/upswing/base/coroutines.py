"""Running a user's coroutines from code that is not async, in a notebook too."""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_STARTING = threading.Lock()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """All coroutines share one loop in a thread of its own, since an async client is tied to the loop that used it."""
    with _STARTING:
        loop = _started_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
