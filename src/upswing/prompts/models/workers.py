"""Requests that wait side by side."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

Request = TypeVar("Request")
Result = TypeVar("Result")


def side_by_side(
    ask: Callable[[Request], Result], requests: Iterable[Request], concurrency: int
) -> Iterator[tuple[int, Result]]:
    """Each request's position and result, as they come. A request is taken only once a thread is free for it.

    Requests under way are paid for, so after any failure their results are handed over before it is raised.
    """
    waiting: dict[Future[Result], int] = {}

    def finished() -> Iterator[tuple[int, Result]]:
        for future in sorted(wait(waiting, return_when=FIRST_COMPLETED).done, key=waiting.__getitem__):
            yield waiting.pop(future), future.result()

    threads = ThreadPoolExecutor(concurrency)
    try:
        for place, request in enumerate(requests):
            waiting[threads.submit(ask, request)] = place
            if len(waiting) == concurrency:
                yield from finished()
        while waiting:
            yield from finished()
    except (Exception, KeyboardInterrupt):
        yield from ((place, future.result()) for future, place in waiting.items() if future.exception() is None)
        raise
    finally:
        threads.shutdown(wait=False)
