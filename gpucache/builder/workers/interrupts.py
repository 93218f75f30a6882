"""Holds Ctrl-C back for a moment.

Raised inside `concurrent.futures`, it can leave a future's lock held, and the pool then hangs.
"""

import contextlib
import queue
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def wait_for(future: Future[Any]) -> None:
    """On a queue, where Ctrl-C is safe."""
    finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    with uninterrupted():
        future.add_done_callback(finished.put)
    finished.get()
