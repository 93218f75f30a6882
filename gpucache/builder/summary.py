"""What a build says when it ends."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from gpucache._text import counted, human_bytes, printable
from gpucache.builder.first_sample import first_sample
from gpucache.builder.store_advice import store_advice
from gpucache.recipes.registry import is_built_in, restore_recipe, shown_name
from gpucache.store.manifest import (
    LABELS_NOTE,
    REJECTED,
    SIZE_NOTES,
    UNKNOWN_LABELS_NOTE,
    Manifest,
)

_UNKNOWN_WORTH_A_WARNING = 0.005  # of the labels
_OF_THE_GENERAL_PATH = "Lengths were learned from the stock processor, which finishes each batch's pictures."
_OF_THE_SLOW_PATH = "This is the slow path: lengths are unknown, and the stock processor runs on every batch."


def describe(folder: Path, manifest: Manifest) -> list[str]:
    """The lines that `build` and `info` share."""
    rejected = counted(manifest.rejected, "rows rejected")
    if manifest.rejected:
        rejected += f", listed in {folder / REJECTED}"
    notes = {note: count for note, count in manifest.notes.items() if note not in SIZE_NOTES}
    unknown_labels, labels = notes.pop(UNKNOWN_LABELS_NOTE, 0), notes.pop(LABELS_NOTE, 0)
    lines = [
        f"{counted(manifest.samples, 'samples')}, {counted(manifest.images, 'images')}, "
        f"{counted(manifest.tokens, 'text tokens')}, {human_bytes(manifest.size)}",
        f"recipe {shown_name(manifest.recipe)} for {manifest.model}",
        rejected,
        *(f"  {count:,} {kind}" for kind, count in manifest.rejections.items()),
        *(counted(count, note) for note, count in notes.items()),
    ]
    lines += store_advice(manifest)
    if unknown_labels > _UNKNOWN_WORTH_A_WARNING * labels:
        lines.append(
            f"Warning: {unknown_labels / labels:.1%} of the labels are the unknown token, <unk>, "
            "which is all that the model would learn to write there. Use a model that knows this language."
        )
    if is_built_in(manifest.recipe) and (vision := restore_recipe(manifest).vision).needs_processor:
        lines.append(_OF_THE_GENERAL_PATH if vision.knows_lengths else _OF_THE_SLOW_PATH)
    return [printable(line) for line in lines]


def summary(headline: str, folder: Path, manifest: Manifest, remarks: Sequence[str]) -> str:
    arguments = [repr(str(folder)), "batch_size=8", *_needed_arguments(manifest)]
    purpose = "train"
    if manifest.has_only_prompts:
        purpose = "generate"
        arguments.append("prompts_only=True")
    lines = [
        headline,
        *(f"  {line}" for line in (*describe(folder, manifest), *remarks)),
        f"Look at it with `gpucache show {shlex.quote(str(folder))}`, and {purpose} from it with:",
        "  from gpucache import GpuCachedLoader",
        f"  loader = GpuCachedLoader({', '.join(arguments)})",
        *first_sample(folder, manifest),
    ]
    return "\n".join(map(printable, lines))


def _needed_arguments(manifest: Manifest) -> list[str]:
    if not is_built_in(manifest.recipe):
        return ["recipe=recipe"]
    if restore_recipe(manifest).vision.needs_processor:
        return ["processor=processor"]
    if block_length := restore_recipe(manifest).task.block_length:
        return [f"max_length={min(block_length, max(2, manifest.tokens))}"]
    return []
