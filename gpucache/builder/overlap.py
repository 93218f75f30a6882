"""An ordered `map` that moves to threads once it finds itself waiting for storage."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_SLOW_SECONDS = 0.0005
_SLOW_CALLS = 3
MOST_IN_FLIGHT = 128


class Overlapper:
    """On a warm disk threads only cost, so they start after a few calls in a row have mostly waited."""

    def __init__(self) -> None:
        self._slow_calls = 0

    def map(
        self, function: Callable[[T], U], items: Iterable[T], in_flight: int = MOST_IN_FLIGHT
    ) -> Iterator[U]:
        items = iter(items)
        while self._slow_calls < _SLOW_CALLS:
            try:
                item = next(items)
            except StopIteration:
                return
            idle_before = time.perf_counter() - time.thread_time()
            result = function(item)
            waited = time.perf_counter() - time.thread_time() - idle_before
            if waited > _SLOW_SECONDS:
                self._slow_calls += 1
            else:
                self._slow_calls = 0
            yield result
        pool = ThreadPoolExecutor(in_flight, "gpucache-io")
        try:
            futures: collections.deque[Future[U]] = collections.deque()
            for item in items:
                futures.append(pool.submit(function, item))
                if len(futures) >= in_flight:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
