"""Shuffled reads of a 2 GB cache that is not in RAM, against LMDB's own `get` with each readahead setting."""

import os
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lmdb
import psutil
import xxhash

from benchmarks.contenders import BATCH
from benchmarks.data import photo_set, pictures
from benchmarks.harness import isolated, parse_arguments, print_rates, ratio, seconds
from gpucache import CachedDataset
from gpucache.loading.reading import Reader
from gpucache.plan.order import PLAIN_WINDOW
from gpucache.plan.steps import Position

CACHE_BYTES = 2 << 30
# A tenth of the cache, so that what readahead drags in is rarely used, as with a cache far larger than RAM.
READS = 2048


def through_the_plan(cache: Path, seed: int) -> Callable[[], int]:
    """The end of an epoch, so that all that is asked for ahead is also used."""
    source = CachedDataset(cache).source
    window, offset = divmod(len(source) - READS, PLAIN_WINDOW)
    steps = Reader(source, batch_size=BATCH, seed=seed).read_from(Position(0, window, offset, BATCH))
    sequences = (images for step in steps for images in step.batch["encoded"].images)
    return lambda: sum(len(image.data) for images in sequences for image in images)


def through_lmdb(cache: Path, seed: int, readahead: bool) -> Callable[[], int]:
    settings = {"subdir": False, "readonly": True, "lock": False, "readahead": readahead}
    shards = [lmdb.open(str(path), **settings).begin(buffers=True) for path in cache.glob("images-*.lmdb")]
    keys = [(shard, key.to_bytes(8, "big")) for shard in shards for key in range(shard.stat()["entries"])]

    def read(shard: lmdb.Transaction, key: bytes) -> int:
        value = shard.get(key)
        xxhash.xxh3_64_intdigest(value)
        return len(value)

    return lambda: sum(read(*each) for each in random.Random(seed).sample(keys, READS))


def measure(reader: Callable[[Path, int], Callable[[], int]], cache: Path, seed: int) -> tuple[float, float]:
    """Images a second, and the bytes that the device read for each byte that was used."""
    for path in cache.iterdir():
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    read, used, before = reader(cache, seed), [], psutil.Process().io_counters().read_bytes
    elapsed = seconds(lambda: used.append(read()))
    return READS / elapsed, (psutil.Process().io_counters().read_bytes - before) / used[0]


def main() -> None:
    options = parse_arguments(__doc__)
    mean_size = statistics.mean(len(jpeg) for jpeg, _ in pictures(options))
    cache = photo_set(options, round(CACHE_BYTES / mean_size)).cache()
    readers = {f"LMDB, readahead={each}": partial(through_lmdb, readahead=each) for each in (True, False)}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in (*readers, "gpucache")}
    for seed in range(options.rounds):
        for name, reader in {**readers, "gpucache": through_the_plan}.items():
            results[name].append(isolated(partial(measure, reader, cache, seed)))
    runs = {name: [rate for rate, _ in own] for name, own in results.items()}
    excess = {name: f"{statistics.median(each for _, each in own):.2f}" for name, own in results.items()}
    print_rates("Cold shuffled reads", runs, bytes_read_for_each_used=excess)
    print(f"\nAgainst the better setting: {min(ratio(runs, 'gpucache', name) for name in readers):.2f}")


if __name__ == "__main__":
    main()
