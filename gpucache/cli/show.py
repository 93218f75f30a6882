"""Print samples as the model gets them, or write a page with their pictures, histograms and rejected rows."""

import argparse
import os
import sys
from pathlib import Path

from gpucache._text import printable
from gpucache.cli.info import LIMITS, add_limits
from gpucache.errors import OptionError, require_integers

_COLOURED = {"context": "{}", "supervised": "\x1b[1;32m{}\x1b[0m", "image": "\x1b[36m{}\x1b[0m"}
_PLAIN = {"context": "{}", "supervised": "[[{}]]", "image": "{}"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cache", metavar="DIR", type=Path)
    parser.add_argument("--html", metavar="FILE", type=Path, help="write one self-contained page")
    parser.add_argument(
        "--start", type=int, default=0, metavar="N", help="the first sample's position; default: 0"
    )
    parser.add_argument("--count", type=int, metavar="N", help="default: 3, or 24 on a page")
    add_limits(parser)


def run(options: argparse.Namespace) -> None:
    from gpucache.cli._page import page
    from gpucache.cli._preview import previews
    from gpucache.cli._survey import open_samples

    require_integers(0, start=options.start)
    require_integers(1, count=options.count)
    samples = open_samples(options.cache, {name: getattr(options, name) for name in LIMITS})
    shown = previews(samples, options.start, options.count or (24 if options.html else 3))
    if not shown:
        count = len(samples)
        if not count:
            fault = f"has {samples.cache.manifest.tokens:,} tokens, too few for one block. Lower --max-length"
        elif options.start >= count:
            fault = f"has {count:,} samples. Lower --start"
        else:
            fault = f"has no sample from position {options.start} on that the limits keep. Raise --max-length"
        raise OptionError(f"{options.cache} {fault}.")
    if options.html:
        try:
            options.html.write_text(page(samples, shown), encoding="utf-8")
        except OSError as error:
            raise OptionError(f"--html: {options.html} cannot be written: {error.strerror}") from None
        print(printable(f"Wrote {options.html}"))
        return
    coloured = (sys.stdout.isatty() or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    styles = _COLOURED if coloured else _PLAIN
    print(f"The loss is on the {styles['supervised'].format('supervised')} tokens.")
    for preview in shown:
        print(f"\n--- {printable(preview.title)}")
        print("".join(styles[kind].format(printable(text)) for kind, text in preview.pieces))
