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
    with tqdm(desc="Checking", total=manifest.size, unit="B", unit_scale=True) as bar:
        faults = list(damaged_files(options.cache, manifest, bar.update))
    if options.decode and not faults:
        faults = list(_undecodable_images(options.cache))
    if faults:
        raise CacheError(
            "\n  ".join([f"{options.cache} is damaged:", *faults])
            + "\nCopy it again, or rebuild it with --overwrite."
        )
    decoded = f", and its {manifest.images:,} images decode" if options.decode else ""
    print(
        printable(
            f"{options.cache} is intact: all {human_bytes(manifest.size)} match their checksums{decoded}."
        )
    )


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

    def fault(entries: Entries) -> str | None:
        (image,) = entries
        where = f"{cache.manifest.image_shards[image['shard']].name}, byte {image['offset']:,}"
        try:
            cache.images.read_ahead(entries)
            (content,) = cache.images.read(entries)
            picture = open_stored(content)
            picture.load()
        except (OSError, ValueError, SyntaxError) as error:
            return f"{where}: {error}"
        if picture.size != (image["stored_width"], image["stored_height"]):
            return f"{where}: wrong size"
        return None

    with (
        ThreadPoolExecutor(usable_cpus()) as pool,
        tqdm(desc="Decoding", total=cache.manifest.images, unit=" images") as bar,
    ):
        for numbers in scan(len(cache.index.images)):
            images = cache.index.images.take(numbers)
            one_by_one = images[images["size"] > 0][:, np.newaxis]
            for found in pool.map(fault, one_by_one):
                bar.update()
                if found is not None:
                    yield found
