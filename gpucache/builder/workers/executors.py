"""Where the workers run: in this process, in forked ones, or on a Ray cluster."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from gpucache._host import usable_cpus
from gpucache.builder.job import Job
from gpucache.builder.workers.interrupts import uninterrupted
from gpucache.builder.workers.ray_executor import on_ray
from gpucache.builder.workers.worker import Executor, Task, Worker, worker_died

# Each has its own tokenizer and chunk in memory, and a shared host may have hundreds of cores.
_MOST_DEFAULT_WORKERS = 32
_worker: Worker | None = None


def open_executor(job: Job, worker: Worker) -> contextlib.AbstractContextManager[Executor]:
    if job.ray_address is not None:
        return on_ray(job, worker)
    workers = job.workers or min(usable_cpus(), _MOST_DEFAULT_WORKERS)
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may not have children
        return contextlib.nullcontext(Executor(lambda task: _finished(task(worker)), 1))
    return _on_forks(worker, workers)


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


@contextlib.contextmanager
def _on_forks(worker: Worker, workers: int) -> Iterator[Executor]:
    """Forked, so that any tokenizer object works and the user's script needs no `__main__` guard."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (worker, os.getpid()))
    children = set()

    def submit(task: Task) -> Future[Any]:
        with uninterrupted():
            return pool.submit(_run, task)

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
    gc.freeze()  # or each collection would walk, and so copy, all that the coordinator had made
    # Pools of threads do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(coordinator,), daemon=True).start()


def _exit_with(coordinator: int) -> None:
    """An orphan would hold the folder's lock for good."""
    while os.getppid() == coordinator:
        time.sleep(0.1)
    os._exit(1)


def _run(task: Task) -> Any:
    assert _worker is not None
    return task(_worker)
