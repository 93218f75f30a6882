"""Runs an iterator on a thread of its own, a bounded number of items ahead."""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from gpucache.errors import OptionError

T = TypeVar("T")


def ended() -> OptionError:
    return OptionError("This pass was ended by a newer one, by set_epoch, load_state_dict or close.")


class Prefetcher(Generic[T]):
    """The iterator's errors reach the consumer in order. `close` must be called."""

    def __init__(self, items: Iterator[T], depth: int, prepare_thread: Callable[[], None]) -> None:
        self._ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._ended = ended()
        self.closed = False
        self._process = os.getpid()
        # A daemon, or an abandoned loop would block exit; joined at exit, or it could die inside torch.
        self._thread = threading.Thread(
            target=self._produce, args=(items, prepare_thread), name="gpucache-read", daemon=True
        )
        atexit.register(self.close)
        self._thread.start()

    @property
    def is_forked(self) -> bool:
        """Then its thread is not in this process."""
        return self._process != os.getpid()

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        self._room.release()
        return item

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        atexit.unregister(self.close)
        if not self.is_forked and threading.current_thread() is not self._thread:
            self._room.release()
            self._thread.join()
        # This frees the batches that nobody took, and wakes a consumer that waits on another thread.
        waited_on, self._ready = self._ready, queue.SimpleQueue()
        for each in (waited_on, self._ready):
            each.put(self._ended)

    def _produce(self, items: Iterator[T], prepare_thread: Callable[[], None]) -> None:
        try:
            prepare_thread()
            while self._room.acquire() and not self.closed:
                self._ready.put(next(items))
        except BaseException as error:  # StopIteration among them
            self._ready.put(error)
