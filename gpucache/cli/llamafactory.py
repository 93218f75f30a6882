"""Run an unchanged LLaMA-Factory config from a cache, which is built on the first run."""

import argparse
import os
from pathlib import Path

_ROOT, _MAX_REJECTED = "GPUCACHE_ROOT", "GPUCACHE_MAX_REJECTED"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    root = os.environ.get(_ROOT, "~/.cache/gpucache")
    parser.add_argument(
        "--cache-root", default=root, metavar="DIR", help=f"default: ${_ROOT}, or ~/.cache/gpucache"
    )
    parser.add_argument(
        "--max-rejected",
        type=float,
        default=os.environ.get(_MAX_REJECTED, "0.05"),
        metavar="FRACTION",
        help="default: 0.05",
    )
    parser.add_argument("command", choices=["train"])
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="as for `llamafactory-cli train`: a YAML file, or flags"
    )


def run(options: argparse.Namespace) -> None:
    from gpucache.integrations.llamafactory.launch import train

    # For the ranks that LLaMA-Factory starts by itself.
    os.environ.update({_ROOT: options.cache_root, _MAX_REJECTED: str(options.max_rejected)})
    train(
        options.arguments, cache_root=Path(options.cache_root).expanduser(), max_rejected=options.max_rejected
    )
