"""`GpuCachedLoader`: the plan, the dataset, the collator and the decoder, run ahead of the training step."""

import functools
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gpucache._numbers import Ints
from gpucache.decode.threads import prepare_thread
from gpucache.errors import OptionError, require_integers
from gpucache.loading.batch import Batch
from gpucache.loading.collator import Collator
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.decoder import Decoder, Pending
from gpucache.loading.planning import make_order
from gpucache.loading.prefetch import Prefetcher
from gpucache.loading.ranks import resolve_ranks
from gpucache.loading.stats import Waits
from gpucache.plan.state import load_state, save_state
from gpucache.plan.steps import Plan, Position, Step
from gpucache.recipes.recipe import Recipe
from gpucache.store.index import IndexView

# Enough reads in flight to keep a disk or a network busy.
_GROUP_SAMPLES = 256
_MOST_GROUP_STEPS = 16


class GpuCachedLoader:
    """Yields a `Batch` for each step of an epoch, with equal shapes on every rank.

    Only a finished pass moves on to the next epoch. Iterating again after `break` restarts the epoch, and
    only `load_state_dict` resumes one.

    Args:
        cache: a folder, or a `CachedDataset`. The options from `max_length` on are that class's.
        batch_size: rows on each rank; with `pack`, packs.
        drop_last: leave out a last step that is not full.
        pack: fill rows of `max_length` with several samples that cannot attend to each other.
        group_by_length: batch samples of similar length, and balance the work over the ranks.
        device, dtype, backend, num_threads: as for `Decoder`.
        rank, world_size: by default torch.distributed's.
        prefetch: how many batches are prepared ahead.
    """

    def __init__(
        self,
        cache: str | os.PathLike[str] | CachedDataset,
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pack: bool = False,
        group_by_length: bool = False,
        device: str | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        num_threads: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 2,
        max_length: int | None = None,
        max_source_length: int | None = None,
        max_target_length: int | None = None,
        max_pixels: int | None = None,
        split: str | None = None,
        val_fraction: float | None = None,
        split_seed: int | None = None,
        limit: int | None = None,
        processor: Any = None,
        recipe: Recipe | None = None,
    ) -> None:
        require_integers(1, batch_size=batch_size or 0, prefetch=prefetch)
        if seed is None:
            raise OptionError("seed must be a whole number, the same on every rank, not None")
        require_integers(0, seed=seed)
        self.dataset = _open_dataset(
            cache,
            max_length=max_length,
            max_source_length=max_source_length,
            max_target_length=max_target_length,
            max_pixels=max_pixels,
            split=split,
            val_fraction=val_fraction,
            split_seed=split_seed,
            limit=limit,
            processor=processor,
            recipe=recipe,
        )
        self.batch_size = int(batch_size)
        self.rank, self.world_size = resolve_ranks(rank, world_size)
        ordering: dict[str, Any] = {
            "shuffle": bool(shuffle),
            "seed": int(seed),
            "pack": bool(pack),
            "group_by_length": bool(group_by_length),
        }
        self._options = {**ordering, **self.dataset._options}
        order = make_order(self.dataset, **ordering)
        self._collator = Collator(self.dataset)
        self._plan = Plan(
            order=order,
            batch_size=self.batch_size,
            world_size=self.world_size,
            drop_last=drop_last,
            dummy_length=self._collator._dummy_length
            if self.world_size > 1 and self._collator._has_images
            else None,
        )
        if drop_last and len(self.dataset) < self._plan.global_batch:
            raise OptionError(
                f"drop_last=True leaves no step: there are {len(self.dataset)} samples, and a step takes "
                f"{self._plan.global_batch}. Lower batch_size, or leave drop_last out."
            )
        self._decoder = Decoder(
            self.dataset, device=device, dtype=dtype, backend=backend, num_threads=num_threads
        )
        self._prefetch = prefetch
        self._position = self._plan.start(0)
        self._resuming = False
        self._pass: Prefetcher[tuple[Pending, Position]] | None = None
        self._lengths: dict[int, int] = {}
        self._waits = Waits()

    @property
    def device(self) -> torch.device:
        return self._decoder.device

    @property
    def backend(self) -> str:
        """The backend in use: "dali" or "cpu"."""
        return self._decoder.backend

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def __len__(self) -> int:
        """The steps in the whole of the current epoch."""
        if self.epoch not in self._lengths:
            self._lengths = {self.epoch: self._plan.count_steps(self.epoch)}
        return self._lengths[self.epoch]

    def __iter__(self) -> Iterator[Batch]:
        self._end_pass()
        if not self._resuming:
            self._position = self._plan.start(self.epoch)
        self._resuming = False
        own = self._pass = Prefetcher(
            self._prepare(self._position),
            self._prefetch,
            functools.partial(prepare_thread, self._decoder._stream),
        )
        try:
            asked, first = time.perf_counter(), True
            for pending, after in own:
                read = time.perf_counter()
                batch = pending.result()
                self._position, delivered = after, time.perf_counter()
                self._waits.add(read=read - asked, decode=delivered - read, first=first)
                yield batch
                del batch, pending
                if own.closed:
                    raise OptionError(
                        "This pass was ended by a newer one, by set_epoch, load_state_dict or close."
                    )
                asked, first = time.perf_counter(), False
                self._waits.training += asked - delivered
            self._position = self._plan.start(self.epoch + 1)
        finally:
            if not own.closed:
                self._end_pass()

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch` from its beginning, unless a position within it has just been loaded."""
        require_integers(0, epoch=epoch)
        self._end_pass()
        if not (self._resuming and epoch == self.epoch):
            self._position, self._resuming = self._plan.start(int(epoch)), False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out. JSON-able, and the same on every rank."""
        return save_state(self._position, self.dataset._cache.manifest.identity, self._options)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. The world size and the batch size may differ."""
        position = load_state(state, self.dataset._cache.manifest.identity, self._options)
        self._end_pass()
        self._position, self._resuming = position, True

    def stats(self) -> dict[str, Any]:
        """`wait_share`, the share of time spent waiting for data; `bottleneck`; and the seconds counted."""
        return self._waits.summary()

    def close(self) -> None:
        """End the threads and free DALI's memory."""
        self._end_pass()
        self._decoder.close()

    def __enter__(self) -> "GpuCachedLoader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _end_pass(self) -> None:
        if self._pass is not None:
            self._pass.close()
            self._pass = None
            self._decoder._threads.shutdown()

    def _prepare(self, position: Position) -> Iterator[tuple[Pending, Position]]:
        for collated, after in self._collated(position):
            yield self._decoder._start(collated), after

    def _collated(self, position: Position) -> Iterator[tuple[dict[str, Any], Position]]:
        """The host's whole share of the work: plan, read, checksum and collate.

        Steps go in groups, and the kernel fetches one group's bytes while the one before is used. Groups
        also halve the time that the GIL is held, because decoding evicts this code from the core's caches.
        """
        samples, steps = self.dataset._samples, self._plan.steps(position, self.rank)
        most = max(2, min(_MOST_GROUP_STEPS, _GROUP_SAMPLES // self.batch_size))

        def locate(step: Step) -> tuple[Step, Ints, IndexView]:
            positions = np.concatenate(step.rows)
            return step, positions, samples.locate(positions)

        def collate(step: Step, positions: Ints, outline: IndexView) -> tuple[dict[str, Any], Position]:
            items = samples.read(positions, outline)
            return self._collator._collate_step(items, step, packed=self._options["pack"]), step.after

        # Nothing overlaps the first batch, so it waits for no other, and the groups start small.
        yield from [collate(*locate(step)) for step in itertools.islice(steps, 1)]
        group = [locate(step) for step in itertools.islice(steps, 1)]
        while group:
            following = [locate(step) for step in itertools.islice(steps, min(most, 2 * len(group)))]
            yield from [collate(*each) for each in group]
            group = following


def _open_dataset(cache: str | os.PathLike[str] | CachedDataset, **options: Any) -> CachedDataset:
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(cache, CachedDataset):
        return CachedDataset(cache, **given)
    if (processor := given.pop("processor", None)) is not None:
        cache._check_processor(processor)
    if given:
        raise OptionError(f"{', '.join(given)} must be given to the CachedDataset, which is already open.")
    return cache
