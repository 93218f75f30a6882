"""Check every checksum of a cache, and optionally decode every image."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from gpucache._text import human_bytes, printable
from gpucache.errors import CacheError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cache", metavar="DIR", type=Path)
    parser.add_argument("--decode", action="store_true", help="also decode every image at full size")


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from gpucache.store.manifest import read_manifest
    from gpucache.store.verify import damaged_files

    manifest = read_manifest(options.cache)
    size = sum(file.size for file in manifest.files())
    with tqdm(desc="Checking", total=size, unit="B", unit_scale=True) as bar:
        faults = list(damaged_files(options.cache, manifest, bar.update))
    if options.decode and not faults:
        faults = list(_undecodable_images(options.cache))
    if faults:
        raise CacheError(
            "\n  ".join([f"{options.cache} is damaged:", *faults])
            + "\nCopy it again, or rebuild it with --overwrite."
        )
    decoded = f", and its {manifest.images:,} images decode" if options.decode else ""
    print(printable(f"{options.cache} is intact: all {human_bytes(size)} match their checksums{decoded}."))


def _undecodable_images(folder: Path) -> Iterator[str]:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np
    from tqdm import tqdm

    from gpucache._host import usable_cpus
    from gpucache.decode.pictures import open_stored
    from gpucache.store.cache import Cache
    from gpucache.store.index import scan
    from gpucache.store.table import Entries

    cache = Cache(folder)

    def fault(row: Entries) -> str | None:
        where = f"{cache.manifest.image_shards[row['shard'][0]].name}, byte {row['offset'][0]:,}"
        try:
            cache.images.read_ahead(row)
            picture = open_stored(cache.images.read(row)[0])
            picture.load()
        except (OSError, ValueError, SyntaxError) as error:
            return f"{where}: {error}"
        return (
            None
            if picture.size == (row["stored_width"][0], row["stored_height"][0])
            else f"{where}: wrong size"
        )

    with (
        ThreadPoolExecutor(usable_cpus()) as pool,
        tqdm(desc="Decoding", total=cache.manifest.images, unit=" images") as bar,
    ):
        for numbers in scan(len(cache.index.images)):
            rows = cache.index.images.take(numbers)
            for result in pool.map(fault, rows[rows["size"] > 0][:, np.newaxis]):
                bar.update()
                yield from filter(None, [result])
