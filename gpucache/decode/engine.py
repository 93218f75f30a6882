"""Runs a backend and the finishing stage on background threads, and falls back to the CPU when DALI fails."""

import functools
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import threadpoolctl
import torch

from gpucache.decode.backends.dali import DaliBackend, Tuning
from gpucache.decode.devices import Lane, automatic_backend, dali_install_command, dali_installed
from gpucache.decode.finish import Finisher
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import EncodedImage, Run, runs_of
from gpucache.errors import DecodeError
from gpucache.recipes.recipe import Recipe

logger = logging.getLogger("gpucache")

GPU_TOLERANCE = 3.0  # levels of 255, as the mean over an image
_IMAGES_CHECKED = 4
_LONGEST_RUN = 16
# DALI repeats a picture's edge where Pillow ignores it, which shows in pictures that are nearly all edge.
_SHORTEST_DALI_EDGE = 32


class Done(NamedTuple):
    mark: Any
    value: Any = None


class Engine:
    """`largest` is the biggest picture worth DALI's memory; rare bigger ones are decoded on the CPU."""

    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        *,
        backend: str,
        threads: int,
        largest: tuple[int, int] = (0, 0),
    ) -> None:
        self.lane = lane = Lane(device)
        self._recipe, pixels = recipe, recipe.pixels
        self.threads = threads
        self.tuning: Tuning | None = None
        self._pixels = pixels
        self._largest = largest
        self._explicit = backend != "auto"
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._process = os.getpid()
        self._dali: DaliBackend | None = None
        self._dali_checked = False
        self.backend, reason = (backend, "") if self._explicit else automatic_backend(lane.device)
        if pixels is None:
            return
        if reason:
            _log_once(f"Decoding with the {self.backend} backend, because {reason}.")
        if self.backend == "dali" and not dali_installed():
            raise DecodeError(f"backend='dali' needs NVIDIA DALI: {dali_install_command()}")
        self._cpu = HostDecoder(pixels.filter)
        with lane.active():
            self._finisher = Finisher(pixels, lane.device)

    def start(
        self, rows: Sequence[Sequence[EncodedImage]], dtype: torch.dtype
    ) -> tuple[dict[str, torch.Tensor], list[Future[Done]]]:
        """The pixel tensors for these rows' images, and the work that is filling them."""
        pixels = self._pixels
        assert pixels is not None
        counts = [[pixels.cells(*image.geometry.views) for image in row] for row in rows]
        shape, starts = self._recipe.canvas([sum(row) for row in counts])
        cells = [
            cell
            for start, row in zip(starts, counts, strict=True)
            if row
            for cell in itertools.accumulate(row[:-1], initial=start)
        ]
        canvas = self.lane.empty(shape, dtype)
        futures = self._fill([image for row in rows for image in row], cells, canvas)
        if pixels.mask_key is None:
            return {pixels.key: canvas}, futures
        mask = self.lane.empty((*shape[:2], *pixels.cell), torch.int64)
        futures += [self.submit(_pad_row, canvas[row], mask[row], sum(own)) for row, own in enumerate(counts)]
        return {pixels.key: canvas, pixels.mask_key: mask}, futures

    def _fill(
        self, images: Sequence[EncodedImage], cells: Sequence[int], canvas: torch.Tensor
    ) -> list[Future[Done]]:
        assert self._pixels is not None
        on_dali = [self.backend == "dali" and self._suits_dali(image) for image in images]
        futures = []
        for dali in set(on_dali):
            chosen = [number for number, choice in enumerate(on_dali) if choice == dali]
            longest = len(chosen) if dali else min(_LONGEST_RUN, -(-len(chosen) // self.threads))
            runs = runs_of([images[n] for n in chosen], [cells[n] for n in chosen], self._pixels, longest)
            if dali:
                futures.append(self.submit(self._on_dali, runs, canvas, pool="dali"))
            else:
                futures += [self.submit(self._on_cpu, [run], canvas) for run in runs]
        return futures

    def submit(self, work: Callable[..., Any], *arguments: Any, pool: str = "cpu") -> Future[Done]:
        if self._process != os.getpid():  # threads do not survive a fork
            self._pools, self._process = {}, os.getpid()
        if pool not in self._pools:
            threads = self.threads if pool == "cpu" else 1
            self._pools[pool] = ThreadPoolExecutor(threads, f"gpucache-{pool}", keep_torch_serial)
        return self._pools[pool].submit(self._in_lane, work, *arguments)

    def rest(self) -> None:
        """Drop queued work and end the threads. They start again when needed."""
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.shutdown(cancel_futures=True)
        self.lane.free_spare_memory()

    def close(self) -> None:
        self.rest()
        self._dali = None

    def _in_lane(self, work: Callable[..., Any], *arguments: Any) -> Done:
        with self.lane.active():
            value = work(*arguments)
            return Done(self.lane.mark(), value)

    def _suits_dali(self, image: EncodedImage) -> bool:
        fits = image.height * image.width <= self._largest[0] * self._largest[1]
        return fits and min(image.height, image.width) >= _SHORTEST_DALI_EDGE

    def _on_cpu(self, runs: Sequence[Run], canvas: torch.Tensor) -> None:
        for run in runs:
            self._finisher.finish(
                run, [self.lane.upload(view) for view in self._cpu_views(run.images)], canvas
            )

    def _cpu_views(self, images: Sequence[EncodedImage]) -> list[torch.Tensor]:
        views = [self.lane.staging((len(images), *size, 4)) for size in images[0].view_sizes()]
        arrays = [view.numpy() for view in views]
        for number, image in enumerate(images):
            try:
                self._cpu.decode(image, [array[number] for array in arrays])
            except (ValueError, OSError, SyntaxError) as error:
                raise DecodeError(
                    f"An image of sample {image.sample_id} does not decode ({error}). "
                    "Run `gpucache verify --decode`."
                ) from error
        return views

    def _on_dali(self, runs: Sequence[Run], canvas: torch.Tensor) -> None:
        decoded = self._try_dali(runs) if self.backend == "dali" else None
        if decoded is None:
            self._on_cpu(runs, canvas)
            return
        for run, views in zip(runs, decoded, strict=True):
            self._finisher.finish(run, views, canvas)

    def _try_dali(self, runs: Sequence[Run]) -> list[list[torch.Tensor]] | None:
        assert self._pixels is not None
        try:
            if self._dali is None:
                self._dali = DaliBackend(
                    self._pixels.filter, self.lane.device, self.threads, self._largest, self.tuning
                )
        except Exception as error:  # DALI raises many kinds, and so does importing it
            self._abandon_dali(f"DALI failed to start: {error}", error)
            return None
        try:
            decoded = self._dali.decode(runs)
        except Exception as error:
            if not self._dali_checked:
                self._abandon_dali(f"DALI failed on its first batch: {error}", error)
            else:
                samples = sorted({image.sample_id for run in runs for image in run.images})
                warnings.warn(
                    f"DALI failed on samples {samples}, which were redone on the CPU: {error}", stacklevel=1
                )
            return None
        if not self._dali_checked and (fault := self._disagreement(runs, decoded)):
            self._abandon_dali(fault, None)
            return None
        self._dali_checked = True
        return decoded

    def _disagreement(self, runs: Sequence[Run], decoded: list[list[torch.Tensor]]) -> str | None:
        places = [
            (run, views, number)
            for run, views in zip(runs, decoded, strict=True)
            for number in range(len(run.images))
        ]
        for run, views, number in places[:_IMAGES_CHECKED]:
            image = run.images[number]
            for view, expected in zip(views, self._cpu_views([image]), strict=True):
                error = (view[number].cpu().float() - expected[0, ..., :3]).abs().mean().item()
                if error > GPU_TOLERANCE:
                    return f"DALI's pixels of sample {image.sample_id} are {error:.1f} levels off the CPU's"
        return None

    def _abandon_dali(self, fault: str, cause: Exception | None) -> None:
        self._dali = None
        if self._explicit:
            raise DecodeError(f"{fault}. Run `gpucache doctor`, or use backend='cpu'.") from cause
        self.backend = "cpu"
        warnings.warn(f"{fault}. Decoding on the CPU instead; `gpucache doctor` may say why.", stacklevel=1)


def _pad_row(cells: torch.Tensor, mask: torch.Tensor, real: int) -> None:
    """Filler cells are zero after normalising, which is how the model knows them."""
    cells[real:] = 0
    mask[:real] = 1
    mask[real:] = 0


@functools.cache
def _log_once(message: str) -> None:
    logger.info(message)


@functools.cache
def _openmp() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def keep_torch_serial() -> None:
    """Stop torch from starting a team of its own under this thread.

    OpenMP's limit is per thread, whereas `torch.set_num_threads` would also reach threads started later.
    """
    torch.get_num_threads()  # torch sets a thread's limit on first use, which must not come afterwards
    _openmp().limit(limits=1)
