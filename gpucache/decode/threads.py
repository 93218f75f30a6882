"""The threads that decode, and what every thread of ours must do before it touches torch."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import threadpoolctl
import torch

from gpucache._numbers import ceil_div
from gpucache.decode.stream import Event, SideStream


class Queued(NamedTuple):
    """The host's part of some work is done. The device's part is done when `event` is."""

    event: Event
    value: Any


class Threads:
    """Runs work on the side stream. Threads start when first needed, and again after `shutdown` or a fork."""

    def __init__(self, stream: SideStream, count: int, *, batches_overlap: bool = False) -> None:
        self.stream = stream
        self.count = count
        self._batches_overlap = batches_overlap
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._process = os.getpid()

    def for_next_batch(self) -> int:
        """How many are to share it. Each share costs Python, and half suffice while batches overlap."""
        is_first = "decode" not in self._pools
        return ceil_div(self.count, 2) if self._batches_overlap and not is_first else self.count

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Queued]:
        return self._pool("decode", self.count).submit(self._run, work, *arguments)

    def submit_serial(self, work: Callable[..., Any], *arguments: Any) -> Future[Queued]:
        """For work that is not thread-safe: it has one thread, and keeps its order."""
        return self._pool("serial", 1).submit(self._run, work, *arguments)

    def shutdown(self) -> None:
        """Drop queued work, and wait for the threads to end."""
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.shutdown(cancel_futures=True)
        self.stream.free_spare_memory()

    def _pool(self, name: str, count: int) -> ThreadPoolExecutor:
        if self._process != os.getpid():  # threads do not survive a fork
            self._pools = {}
            self._process = os.getpid()
        if name not in self._pools:
            # The threads must not refer to `self`, or a decoder that is dropped would keep them for good.
            self._pools[name] = ThreadPoolExecutor(count, f"gpucache-{name}", prepare_thread, (self.stream,))
        return self._pools[name]

    def _run(self, work: Callable[..., Any], *arguments: Any) -> Queued:
        with self.stream.active():
            value = work(*arguments)
            return Queued(self.stream.record_event(), value)


def prepare_thread(stream: SideStream) -> None:
    """Call it first on any new thread that works for the loader."""
    stream.bind_thread()
    _keep_torch_serial()


def _keep_torch_serial() -> None:
    """Stop torch from starting a team of its own under this thread.

    OpenMP's limit is per thread, whereas `torch.set_num_threads` would also reach threads started later.
    """
    torch.get_num_threads()  # torch sets a thread's limit on first use, which must not come afterwards
    _openmp().limit(limits=1)


@functools.cache
def _openmp() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")
