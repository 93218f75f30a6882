"""The workers as Ray tasks. Every node must see the images and the output folder at the same paths."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from gpucache.builder.job import Job
from gpucache.builder.workers.worker import Executor, Task, Worker, worker_died
from gpucache.errors import CacheError, OptionError
from gpucache.store.manifest import MARKER

_RETRIES = 3


@contextlib.contextmanager
def on_ray(job: Job, worker: Worker) -> Iterator[Executor]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise OptionError("--ray-address needs the extra `ray`: pip install ray") from None
    connected_already = ray.is_initialized()
    if not connected_already:
        options: dict[str, Any] = {}
        if job.ray_address == "local":
            options = {"num_cpus": job.workers, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        try:
            ray.init(job.ray_address, log_to_driver=False, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise OptionError(f"No Ray cluster answers at {job.ray_address!r}: {error}") from None
    try:
        # A task writes under fresh names, so Ray can rerun a lost one, and the sweep removes what it left.
        run = ray.remote(max_retries=_RETRIES)(_run)
        shared_worker = [ray.put(worker)]  # in a list, or Ray would unpickle it for each task
        marker = str(job.out / MARKER)

        def submit(task: Task) -> Future[Any]:
            reference: Any = run.remote(shared_worker, task, marker)
            future: Future[Any] = reference.future()
            return future

        yield Executor(submit, job.workers or max(1, int(ray.cluster_resources().get("CPU", 1))))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise worker_died(type(error).__name__) from error
    finally:
        if not connected_already:
            ray.shutdown()


def _run(shared_worker: list[Any], task: Task, marker: str) -> Any:
    if not os.path.exists(marker):
        folder = os.path.dirname(marker)
        raise CacheError(
            f"The Ray node {os.uname().nodename} does not see {folder}. Put --out on shared storage."
        )
    return task(_fetched(shared_worker[0]))


@functools.lru_cache(maxsize=1)
def _fetched(reference: Any) -> Worker:
    import ray

    worker: Worker = ray.get(reference)
    return worker
