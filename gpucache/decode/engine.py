"""Fills a batch's pixel tensor on background threads: lay out, decode, finish."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch

from gpucache._numbers import ceil_div, clamp
from gpucache.decode.backends.protocol import Backend, BackendOptions, Views
from gpucache.decode.backends.table import open_backends
from gpucache.decode.backlog import Backlog
from gpucache.decode.finish import Finisher, finish_padding
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.layout import Layout, Run, lay_out
from gpucache.decode.threads import Queued, Threads
from gpucache.recipes.visions.protocol import Vision

# Few enough that a run's pictures are still in the processor's cache when they are finished.
_MOST_PIXELS_IN_A_RUN = 2_000_000
# Small files decode so fast that the threads run out of work while the reader is busy. Short runs keep them
# on the oldest batch, which leaves the others in reserve. For larger files they would only cost more Python.
_SMALL_FILE_BYTES = 50_000
_MOST_PIXELS_IN_A_SHORT_RUN = 420_000

_Targets = Sequence[torch.Tensor]  # the cells of each copy of a batch


class _Work(NamedTuple):
    """What a thread does in one go."""

    submit: Callable[..., Future[Queued]]
    runs: Sequence[Run]
    decode: Callable[[], list[Views]]


class Prepared(NamedTuple):
    """A batch that has been laid out, and has no pixel tensor yet."""

    layout: Layout
    work: list[_Work]


class Engine:
    """`backend` is a name from the table or "auto", and `largest_pixels` is as in `BackendOptions`."""

    def __init__(self, vision: Vision, threads: Threads, *, backend: str, largest_pixels: int = 0) -> None:
        pixels = vision.pixels
        assert pixels is not None
        self._vision = vision
        self._pixels = pixels
        self._threads = threads
        self._stream = threads.stream
        options = BackendOptions(
            filter=pixels.filter, stream=self._stream, threads=threads.count, largest_pixels=largest_pixels
        )
        self._chosen, self._reference = open_backends(backend, options)
        self._backlog = Backlog(self._chosen)
        with self._stream.active():
            self._finisher = Finisher(pixels, self._stream.device)

    @property
    def backend(self) -> str:
        return self._chosen.name

    @property
    def shares_calls(self) -> bool:
        """Whether a batch's images are decoded along with those of later ones that have been prepared."""
        return self._chosen.serial

    def prepare(self, sequences: Sequence[Sequence[EncodedImage]]) -> Prepared:
        """For the images of a batch's sequences."""
        layout = lay_out(sequences, self._vision, self._pixels)
        accepted, refused = [], []
        for run in layout.runs:
            for is_accepted, part in run.parted_by(self._chosen.accepts):
                if is_accepted:
                    accepted.append(part)
                else:
                    refused.append(part)
        if self._chosen.serial:
            work = self._serial_work(accepted)
        else:
            work = self._parallel_work(self._chosen, accepted)
        return Prepared(layout, work + self._parallel_work(self._reference, refused))

    def start(
        self, batch: Prepared, dtype: torch.dtype, *, copies: int = 1
    ) -> tuple[dict[str, torch.Tensor], list[Future[Queued]]]:
        """Its pixel tensors, and the work that is filling them.

        They have its sequences `copies` times over. Each image is still decoded once.
        """
        pixels, layout = self._pixels, batch.layout
        canvas = self._stream.empty((copies * layout.shape[0], *layout.shape[1:]), dtype)
        tensors = {pixels.key: canvas}
        all_cells = self._finisher.cells_of(canvas)
        targets = all_cells.chunk(copies) if copies > 1 else [all_cells]
        futures = [work.submit(self._fill, work.runs, work.decode, targets) for work in batch.work]

        if pixels.mask_key is not None:
            sequence_count, cell_count = layout.shape[:2]
            mask = self._stream.empty((copies * sequence_count, cell_count, *pixels.cell), torch.int64)
            tensors[pixels.mask_key] = mask
            for number, real_cells in enumerate(layout.cells_per_sequence * copies):
                futures.append(self._threads.submit(finish_padding, canvas[number], mask[number], real_cells))
        return tensors, futures

    def close(self) -> None:
        """Free the backend's memory. The threads must have been shut down."""
        self._chosen.close()

    def _serial_work(self, runs: list[Run]) -> list[_Work]:
        if not runs:
            return []
        return [_Work(self._threads.submit_serial, runs, self._backlog.add([run.images for run in runs]))]

    def _parallel_work(self, backend: Backend, runs: list[Run]) -> list[_Work]:
        if not runs:
            return []
        images = [image for run in runs for image in run.images]
        images_per_thread = ceil_div(len(images), self._threads.for_next_batch())
        most_pixels = _most_pixels_in_a_run(images)
        pieces = []
        for run in runs:
            height, width = run.images[0].geometry.resizes[-1].size
            most_images = most_pixels // (height * width)
            pieces += run.cut_to(clamp(most_images, 1, images_per_thread))
        submit = self._threads.submit
        return [_Work(submit, [piece], partial(backend.decode, [piece.images])) for piece in pieces]

    def _fill(self, runs: Sequence[Run], decode: Callable[[], list[Views]], targets: _Targets) -> None:
        for run, views in zip(runs, decode(), strict=True):
            for cells in targets:
                self._finisher.finish(run, views, cells)


def _most_pixels_in_a_run(images: Sequence[EncodedImage]) -> int:
    mean_bytes = sum([len(image.data) for image in images]) / len(images)
    return _MOST_PIXELS_IN_A_SHORT_RUN if mean_bytes < _SMALL_FILE_BYTES else _MOST_PIXELS_IN_A_RUN
