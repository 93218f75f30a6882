"""Stops a build that has rejected too many rows."""

from collections.abc import Mapping
from pathlib import Path

from gpucache._text import counted, printable
from gpucache.errors import DataError
from gpucache.store.manifest import Manifest

_REASONS_SHOWN = 5


def require_few_rejections(
    manifest: Manifest, max_rejected: float, *, first_reasons: Mapping[str, str], listed_in: Path
) -> None:
    rows = manifest.samples + manifest.rejected
    if manifest.samples and manifest.rejected / rows <= max_rejected:
        return
    headline = f"{manifest.rejected:,} of {counted(rows, 'rows were rejected')}"
    remedy = "Fix them"
    if manifest.samples:
        headline += f", more than --max-rejected {max_rejected:g} allows"
        remedy += ", or raise --max-rejected: the work done is reused"
    lines = [f"{headline}:"]
    for kind, count in list(manifest.rejections.items())[:_REASONS_SHOWN]:
        example = f", the first: {first_reasons[kind]}" if kind in first_reasons else ""
        lines.append(f"  {count:,} {kind}{example}")
    lines.append(f"All are in {listed_in}. {remedy}.")
    raise DataError(printable("\n".join(lines)))
