"""Measure gpucache beside an eager dataset and a lazy Pillow DataLoader, on generated data or your own."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from gpucache._host import usable_cpus
from gpucache.cli import exit_status
from gpucache.errors import OptionError, require_integers


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gpucache.bench", description=__doc__)
    add = parser.add_argument
    given = parser.add_mutually_exclusive_group()
    given.add_argument(
        "--data", metavar="DATA", help="what `gpucache build` takes, or a folder of JPEG files alone"
    )
    given.add_argument("--cache", metavar="DIR", type=Path, help="a cache that is already built")
    add("--model", default="bytes", metavar="NAME_OR_DIR", help="for building --data; default: bytes")
    add("--media-dir", metavar="DIR", help="for building --data")
    add("--samples", type=int, default=3000, metavar="N", help="at most this many are timed; default: 3000")
    add("--batch-size", type=int, metavar="N", help="default: 32, or fewer for large pictures")
    add("--threads", type=int, default=min(usable_cpus(), 16), metavar="N", help="and DataLoader workers")
    add("--rounds", type=int, default=3, metavar="N", help="default: 3")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    options = parser.parse_args()
    return exit_status(lambda: _run(options))


def _run(options: argparse.Namespace) -> None:
    from gpucache.bench.compare import compare, table

    sizes = {name: getattr(options, name) for name in ("samples", "batch_size", "threads", "rounds")}
    require_integers(1, **sizes)
    if options.json and not options.json.parent.is_dir():
        raise OptionError(f"--json: the folder {options.json.parent} does not exist")
    with tempfile.TemporaryDirectory(prefix="gpucache-bench-") as folder:
        report = compare(options.cache or _build(options, Path(folder)), Path(folder), **sizes)
    print(table(report))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


def _build(options: argparse.Namespace, scratch: Path) -> Path:
    from gpucache.bench import photos
    from gpucache.builder.build import build_cache

    data = options.data
    print("Preparing the data and its cache...", file=sys.stderr)
    if data is None:
        data = photos.write_dataset(scratch / "data", photos.generated(), options.samples)
    elif pictures := _bare_photographs(Path(data)):
        data = photos.write_dataset(scratch / "data", pictures, options.samples)
    return build_cache(
        data, out=scratch / "cache", model=options.model, media_dir=options.media_dir, quiet=True
    )


def _bare_photographs(path: Path) -> list[tuple[bytes, str]]:
    """Those of a folder that holds no data file."""
    from gpucache.bench import photos
    from gpucache.sources.discover import is_data_file

    if not path.is_dir() or any(is_data_file(child.name) for child in path.iterdir()):
        return []
    return photos.photographs(path)


if __name__ == "__main__":
    raise SystemExit(main())
