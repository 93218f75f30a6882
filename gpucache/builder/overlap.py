"""An ordered `map` that moves to threads once it finds itself waiting for storage."""

import collections
import itertools
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import psutil

T = TypeVar("T")
U = TypeVar("U")

_SLOW_SECONDS = 0.0005
_SLOW_CALLS = 3
MOST_IN_FLIGHT = 128
_THREAD_ADDRESS_BYTES = 72 << 20  # its stack, and its arena in glibc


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
        yield from _on_threads(function, items, in_flight)


def _on_threads(function: Callable[[T], U], items: Iterator[T], in_flight: int) -> Iterator[U]:
    threads = min(in_flight, _threads_that_fit())
    while threads > 1:
        futures: collections.deque[Future[U]] = collections.deque()
        refused: list[T] = []
        pool = ThreadPoolExecutor(threads, "gpucache-io")
        try:
            for item in items:
                try:
                    futures.append(pool.submit(function, item))
                except RuntimeError:  # no new thread could be started
                    refused.append(item)
                    break
                if len(futures) >= threads:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
        if not refused:
            return
        items, threads = itertools.chain(refused, items), threads // 2
    yield from map(function, items)


def _threads_that_fit() -> int:
    """In half of the address space that `ulimit -v` leaves."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return MOST_IN_FLIGHT
    return int(limit - psutil.Process().memory_info().vms) // 2 // _THREAD_ADDRESS_BYTES
