"""Describe a cache: its size, its lengths, what limits would cut, and what grouping or packing would save."""

import argparse
import json
from pathlib import Path

from gpucache._text import counted, printable

LIMITS = ("max_length", "max_source_length", "max_target_length", "max_pixels")
_SOURCES_SHOWN = 20


def add_limits(parser: argparse.ArgumentParser) -> None:
    for name in LIMITS:
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=int, metavar="N", help=f"as the loader's {name}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cache", metavar="DIR", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_limits(parser)
    parser.add_argument(
        "--batch-size", type=int, default=8, metavar="N", help="over all ranks, for the padding; default: 8"
    )


def run(options: argparse.Namespace) -> None:
    from gpucache.builder.summary import describe
    from gpucache.cli._survey import open_samples, survey
    from gpucache.errors import require_integers
    from gpucache.recipes.registry import describe_name
    from gpucache.store.by_source import shares_by_source

    require_integers(1, batch_size=options.batch_size)
    samples = open_samples(options.cache, {name: getattr(options, name) for name in LIMITS})
    manifest = samples.cache.manifest
    found = survey(samples, options.batch_size)
    shares = shares_by_source(samples.cache)
    if options.json:
        recipe, family = describe_name(manifest.recipe)
        keys = ("samples", "images", "tokens", "rejected", "rejections", "model", "policies", "notes")
        report = {
            "format_version": manifest.format_version,
            **{key: getattr(manifest, key) for key in keys},
            "recipe": recipe,
            "family": family,
            "vocab_size": manifest.tokenizer["size"],
            "bytes": manifest.size,
            "sources": {name: share._asdict() for name, share in shares.items()},
            **(found.to_json() if found else {}),
        }
        print(json.dumps(report, indent=2))
        return
    print(printable(f"{options.cache} (format {manifest.format_version})"))
    unknown = "Lengths are not known: they depend on a recipe or a processor that is given at load time."
    for line in [*describe(options.cache, manifest), *(found.lines() if found else [unknown])]:
        print(f"  {line}")
    print("  by source:")
    for name, share in list(shares.items())[:_SOURCES_SHOWN]:
        counts = f"{counted(share.samples, 'samples')}, {counted(share.tokens, 'text tokens')}"
        print(printable(f"    {name}: {counts}"))
    if len(shares) > _SOURCES_SHOWN:
        print(f"    and {len(shares) - _SOURCES_SHOWN:,} more, which --json lists")
