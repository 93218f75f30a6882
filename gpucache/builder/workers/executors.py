"""Where chunks are built: in this process, in forked ones, or on a Ray cluster."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from gpucache._host import usable_cpus
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.workers.interrupts import uninterrupted
from gpucache.builder.workers.ray_executor import on_ray
from gpucache.builder.workers.worker import Executor, Worker, worker_died
from gpucache.store.files import File

# One coordinator cannot feed more than this.
_MOST_DEFAULT_WORKERS = 32
_worker: Worker | None = None


def open_executor(job: Job, worker: Worker) -> contextlib.AbstractContextManager[Executor]:
    if job.ray_address is not None:
        return on_ray(job, worker)
    workers = job.workers or min(usable_cpus(), _MOST_DEFAULT_WORKERS)
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may not have children
        return contextlib.nullcontext(Executor(lambda chunk: _finished(worker(chunk)), 1))
    return _on_forks(worker, workers)


def _finished(file: File) -> Future[File]:
    future: Future[File] = Future()
    future.set_result(file)
    return future


@contextlib.contextmanager
def _on_forks(worker: Worker, workers: int) -> Iterator[Executor]:
    """Forked, so that any tokenizer object works and the user's script needs no `__main__` guard."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (worker, os.getpid()))
    children = set()

    def submit(chunk: Chunk) -> Future[File]:
        with uninterrupted():
            return pool.submit(_build, chunk)

    try:
        started = pool.submit(int)  # forks now, before the coordinator has threads or torch
        children = set(multiprocessing.active_children()) - others
        started.result()
        yield Executor(submit, workers)
    except BrokenProcessPool:
        raise worker_died("killed by a signal") from None
    except KeyboardInterrupt:
        for process in children:
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(worker: Worker, coordinator: int) -> None:
    global _worker
    _worker = worker
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(coordinator,), daemon=True).start()


def _exit_with(coordinator: int) -> None:
    """An orphan would hold the folder's lock for good."""
    while os.getppid() == coordinator:
        time.sleep(0.1)
    os._exit(1)


def _build(chunk: Chunk) -> File:
    assert _worker is not None
    return _worker(chunk)
