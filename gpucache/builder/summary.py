"""What a build says when it ends."""

import shlex
from pathlib import Path

from gpucache._text import human_bytes, printable
from gpucache.recipes.registry import is_built_in
from gpucache.recipes.visions.stock import Stock
from gpucache.store.manifest import FITTED_BYTES_NOTE, RAW_BYTES_NOTE, REJECTED, Manifest

_FIT_WORTH_MENTIONING = 4  # times smaller


def describe(folder: Path, manifest: Manifest) -> list[str]:
    """The lines that `build` and `info` share."""
    size = sum(file.size for file in manifest.files())
    lines = [
        f"{manifest.samples:,} samples, {manifest.images:,} images, {manifest.tokens:,} text tokens, "
        f"{human_bytes(size)}",
        f"recipe {manifest.recipe} for {manifest.model}",
        f"{manifest.rejected:,} rows rejected"
        + (f", listed in {folder / REJECTED}" if manifest.rejected else ""),
        *(f"  {count:,} {kind}" for kind, count in manifest.rejections.items()),
        *(
            f"{count:,} {note}"
            for note, count in manifest.notes.items()
            if note not in (RAW_BYTES_NOTE, FITTED_BYTES_NOTE)
        ),
    ]
    raw, fitted = manifest.notes.get(RAW_BYTES_NOTE, 0), manifest.notes.get(FITTED_BYTES_NOTE, 0)
    if manifest.policies["store"] == "raw" and raw > _FIT_WORTH_MENTIONING * fitted:
        lines.append(
            "The pictures are far larger than the model uses: --store fit would keep about "
            f"{human_bytes(fitted)} of {human_bytes(raw)}, and every epoch would decode that much less."
        )
    if manifest.recipe == Stock.name:
        lines.append(
            "This is the slow path: the model has no recipe, so its stock processor runs on every batch."
        )
    return [printable(line) for line in lines]


def summary(headline: str, folder: Path, manifest: Manifest) -> str:
    arguments = [repr(str(folder)), "batch_size=8"]
    if manifest.recipe == "text":
        arguments.append(f"max_length={min(manifest.settings['max_length'], max(2, manifest.tokens))}")
    if manifest.recipe == Stock.name:
        arguments.append("processor=processor")
    if not is_built_in(manifest.recipe):
        arguments.append("recipe=recipe")
    return "\n".join(
        [
            printable(headline),
            *(f"  {line}" for line in describe(folder, manifest)),
            printable(f"Look at it with `gpucache show {shlex.quote(str(folder))}`, and train from it with:"),
            "  from gpucache import GpuCachedLoader",
            printable(f"  loader = GpuCachedLoader({', '.join(arguments)})"),
        ]
    )
