"""`GpuCachedLoader`: reading and decoding, run ahead of the training step."""

import functools
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any

import torch

from gpucache._iterators import several_at_a_time
from gpucache.decode.threads import prepare_thread
from gpucache.errors import OptionError, require_integers
from gpucache.loading.accepted import DatasetLike, as_dataset
from gpucache.loading.batch import Batch
from gpucache.loading.dataset import CachedDataset, give_processor
from gpucache.loading.decoding import Decoding, Pending
from gpucache.loading.prefetch import Prefetcher, ended
from gpucache.loading.ranks import resolve_ranks
from gpucache.loading.reading import Reader
from gpucache.loading.stats import Waits
from gpucache.plan.state import load_state, save_state
from gpucache.plan.steps import Position
from gpucache.recipes.recipe import Recipe


class GpuCachedLoader:
    """Yields a `Batch` for each step of an epoch, with equal shapes on every rank.

    A pass that has handed out its last batch moves on to the next epoch. Iterating again after an earlier
    `break` restarts the epoch, and only `load_state_dict` resumes one.

    Args:
        cache: a folder, a `CachedDataset` or a `Mixture`. The options from `max_length` on are the dataset's.
        batch_size: samples on each rank; with `pack`, packs.
        drop_last: leave out a last step that is not full.
        pack: fill sequences of `max_length` with several samples that cannot attend to each other.
        group_by_length: batch samples of similar length, and balance the work over the ranks.
        device, dtype, backend, num_threads: as for `Decoder`.
        rank, world_size: by default torch.distributed's.
        prefetch: how many batches are prepared ahead.
    """

    def __init__(
        self,
        cache: DatasetLike,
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
        prompts_only: bool = False,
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
            prompts_only=prompts_only or None,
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
        source = self.dataset.source
        self._identity = source.about.identity
        self._options = {**ordering, **source.about.options}
        self._reader = Reader(
            source,
            batch_size=self.batch_size,
            drop_last=drop_last,
            rank=self.rank,
            world_size=self.world_size,
            **ordering,
        )
        self._plan = self._reader.plan
        self._decoding = Decoding(
            source,
            device=device,
            dtype=dtype,
            backend=backend,
            num_threads=num_threads,
            batches_overlap=prefetch > 1,
        )
        self._prefetch = prefetch
        self._position = self._plan.start(0)
        self._resuming = False
        self._resumes_a_finished_epoch = False
        self._prefetcher: Prefetcher[tuple[Pending, Position]] | None = None
        self._steps_by_epoch: dict[int, int] = {}
        self._waits = Waits()

    @property
    def device(self) -> torch.device:
        return self._decoding.stream.device

    @property
    def backend(self) -> str:
        """The backend in use: "dali" or "cpu"."""
        return self._decoding.backend

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def sampler(self) -> "GpuCachedLoader":
        """The loader itself, for trainers that call `loader.sampler.set_epoch`, as Lightning does."""
        return self

    def __len__(self) -> int:
        """The steps in the whole of the current epoch."""
        if self.epoch not in self._steps_by_epoch:
            self._steps_by_epoch = {self.epoch: self._plan.count_steps(self.epoch)}
        return self._steps_by_epoch[self.epoch]

    def __iter__(self) -> Iterator[Batch]:
        self._end_pass()
        if self._resumes_a_finished_epoch:
            self._resumes_a_finished_epoch = self._resuming = False
            return
        if not self._resuming:
            self._position = self._plan.start(self.epoch)
        self._resuming = False
        next_epoch = self._plan.start(self.epoch + 1)
        prepare = functools.partial(prepare_thread, self._decoding.stream)
        prefetcher = self._prefetcher = Prefetcher(self._started(self._position), self._prefetch, prepare)
        try:
            asked = time.perf_counter()
            is_first = True
            for pending, after in prefetcher:
                read = time.perf_counter()
                batch = _result_of(pending)
                delivered = time.perf_counter()
                self._position = after
                self._waits.add(read=read - asked, decode=delivered - read, first=is_first)
                yield batch
                del batch, pending  # so that its memory can serve the batch after the next
                if prefetcher.closed:
                    raise ended()
                if prefetcher.is_forked:
                    raise OptionError(
                        "A pass cannot go on in a forked process. Iterate over the loader anew there."
                    )
                asked = time.perf_counter()
                is_first = False
                self._waits.training += asked - delivered
            self._position = next_epoch
        finally:
            if not prefetcher.closed:
                self._end_pass()

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch` from its beginning, unless a position within it has just been loaded.

        If that position is its very end, the next pass is empty, and the one after it is the next epoch.
        """
        require_integers(0, epoch=epoch)
        self._end_pass()
        self._resumes_a_finished_epoch = self._resuming and self._position == self._plan.start(int(epoch) + 1)
        if not (self._resuming and epoch == self.epoch) and not self._resumes_a_finished_epoch:
            self._position = self._plan.start(int(epoch))
            self._resuming = False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out. JSON-able, and the same on every rank."""
        return save_state(self._position, self._identity, self._options)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. The world size and the batch size may differ."""
        position = load_state(state, self._identity, self._options)
        self._end_pass()
        self._position = position
        self._resuming = True
        self._resumes_a_finished_epoch = False

    def stats(self) -> dict[str, Any]:
        """`wait_share`, the share of time spent waiting for data; `bottleneck`; and the seconds counted."""
        return self._waits.summary()

    def close(self) -> None:
        """End the threads and free DALI's memory."""
        self._end_pass()
        self._decoding.close()

    def __enter__(self) -> "GpuCachedLoader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _end_pass(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.close()
            self._decoding.threads.shutdown()

    def _started(self, position: Position) -> Iterator[tuple[Pending, Position]]:
        """Runs on the prefetcher's thread."""
        decoding = self._decoding
        prepared = ((decoding.prepare(step.batch), step.after) for step in self._reader.read_from(position))
        first = itertools.islice(prepared, 1)  # which training waits for, so it goes alone
        for start, after in itertools.chain(first, several_at_a_time(prepared, decoding.batches_together)):
            yield start(), after


def _result_of(pending: Pending) -> Batch:
    try:
        return pending.result()
    except CancelledError:  # by another thread
        raise ended() from None


def _open_dataset(cache: DatasetLike, **options: Any) -> CachedDataset:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(cache, str | os.PathLike):
        return CachedDataset(cache, **given)
    dataset = as_dataset(cache)
    if (processor := given.pop("processor", None)) is not None:
        give_processor(dataset, processor)
    if given:
        raise OptionError(f"{', '.join(given)} must be given to the CachedDataset, which is already open.")
    return dataset
