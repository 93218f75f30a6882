"""What completes a batch on the decoding threads: a backend, the model's own processor, both or nothing."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import torch

from gpucache.decode.backends.protocol import BackendOptions
from gpucache.decode.backends.table import AUTO, REFERENCE, automatic_backend
from gpucache.decode.engine import Engine
from gpucache.decode.pictures import upright_picture
from gpucache.decode.stream import SideStream
from gpucache.decode.threads import Queued, Threads
from gpucache.decode.whole import WholeDecoder
from gpucache.errors import OptionError
from gpucache.loading.batch import Batch
from gpucache.loading.collation import Encoded
from gpucache.loading.samples.protocol import SampleSource
from gpucache.recipes.visions.protocol import BatchProcessor, Finisher

# Keys whose tensors are being filled, and the work. A future's value, if it has one, holds more keys.
Started = tuple[dict[str, torch.Tensor], list[Future[Queued]]]
Start = Callable[[], Started]


class Stage(Protocol):
    @property
    def backend(self) -> str: ...

    @property
    def shares_calls(self) -> bool:
        """Whether batches cost less if the next is prepared before one is started."""
        return False

    def prepare(self, encoded: Encoded, dtype: torch.dtype) -> Start:
        """What starts the batch. Its tensors take no memory until then."""

    def close(self) -> None:
        return None


def open_stage(source: SampleSource, threads: Threads, backend: str) -> Stage:
    about = source.about
    vision = about.recipe.vision
    if not vision.knows_lengths and backend not in (AUTO, REFERENCE):
        raise OptionError(
            f"backend={backend!r} does not apply on the slow path, where the stock processor does all."
        )
    if process := vision.batch_processor(about.name):
        return _ProcessorStage(process, threads)
    if finish := about.has_images and vision.finisher(about.name):
        return _FinishingStage(finish, threads, backend, source.largest_usual_pixels())
    if vision.pixels is None:
        name = automatic_backend(threads.stream.device)[0] if backend == AUTO else backend
        return _TextStage(name)
    return _BackendStage(
        Engine(vision, threads, backend=backend, largest_pixels=source.largest_usual_pixels())
    )


def _start_nothing() -> Started:
    return {}, []


class _BackendStage(Stage):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def backend(self) -> str:
        return self._engine.backend

    @property
    def shares_calls(self) -> bool:
        return self._engine.shares_calls

    def prepare(self, encoded: Encoded, dtype: torch.dtype) -> Start:
        if not any(encoded.images):
            return _start_nothing
        return partial(self._engine.start, self._engine.prepare(encoded.images), dtype, copies=encoded.copies)

    def close(self) -> None:
        self._engine.close()


class _FinishingStage(Stage):
    """A batch is one piece of work, so as many threads are busy as batches are prefetched."""

    def __init__(self, finish: Finisher, threads: Threads, backend: str, largest_pixels: int) -> None:
        self._finish = finish
        self._threads = threads
        stream = threads.stream
        if stream.device.type != "cpu" and not finish.works_on_any_device():
            stream = SideStream(torch.device("cpu"))
        options = BackendOptions(
            filter="bilinear", stream=stream, threads=threads.count, largest_pixels=largest_pixels
        )
        self._decoder = WholeDecoder(backend, options)

    @property
    def backend(self) -> str:
        return self._decoder.chosen.name

    def prepare(self, encoded: Encoded, dtype: torch.dtype) -> Start:
        if not any(encoded.images):
            return _start_nothing
        submit = self._threads.submit_serial if self._decoder.chosen.serial else self._threads.submit
        return lambda: ({}, [submit(self._run, encoded, dtype)])

    def close(self) -> None:
        self._decoder.chosen.close()

    def _run(self, encoded: Encoded, dtype: torch.dtype) -> dict[str, Any]:
        decoded = iter(self._decoder.decode([image for images in encoded.images for image in images]))
        pictures = [[next(decoded) for _ in images] for images in encoded.images]
        geometries = [[image.geometry for image in images] for images in encoded.images]
        finished = self._finish(pictures * encoded.copies, geometries * encoded.copies)
        return self._threads.stream.upload_tensors(Batch(finished).to(dtype))


class _TextStage(Stage):
    def __init__(self, backend: str) -> None:
        self._backend = backend

    @property
    def backend(self) -> str:
        return self._backend

    def prepare(self, encoded: Encoded, dtype: torch.dtype) -> Start:
        return _start_nothing


class _ProcessorStage(Stage):
    backend = REFERENCE

    def __init__(self, process: BatchProcessor, threads: Threads) -> None:
        self._process = process
        self._threads = threads
        self._lock = threading.Lock()  # a fast tokenizer cannot be shared between threads

    def prepare(self, encoded: Encoded, dtype: torch.dtype) -> Start:
        return lambda: ({}, [self._threads.submit(self._run, encoded, dtype)])

    def _run(self, encoded: Encoded, dtype: torch.dtype) -> dict[str, Any]:
        pictures = [[upright_picture(image) for image in images] for images in encoded.images]
        with self._lock:
            processed = self._process(encoded.segments, encoded.prompts, pictures)
        return self._threads.stream.upload_tensors(Batch(processed).to(dtype))
