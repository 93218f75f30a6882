"""What a cache's images take on disk under each `--store`, and which of them suits the data."""

from gpucache._text import human_bytes
from gpucache.recipes.registry import is_built_in, restore_recipe
from gpucache.store.manifest import FITTED_BYTES_NOTE, PIXEL_BYTES_NOTE, RAW_BYTES_NOTE, Manifest

_PIXELS_SUIT_UP_TO = 2  # times the size of the originals
_FIT_WORTH_MENTIONING = 4  # times smaller


def store_advice(manifest: Manifest) -> list[str]:
    raw, fitted, pixels = (
        manifest.notes.get(note, 0) for note in (RAW_BYTES_NOTE, FITTED_BYTES_NOTE, PIXEL_BYTES_NOTE)
    )
    is_resized = not is_built_in(manifest.recipe) or restore_recipe(manifest).vision.pixels is not None
    if not (raw and is_resized):
        return []
    sizes = {"raw": human_bytes(raw), "fit": f"about {human_bytes(fitted)}"}
    if pixels:  # which format 1 has not counted
        sizes["pixels"] = human_bytes(pixels)
    costs = ", ".join(f"{name} {size}" for name, size in sizes.items())
    if 0 < pixels <= _PIXELS_SUIT_UP_TO * raw:
        advice = "--store pixels suits them: it leaves nothing to decode, and loses nothing."
    elif raw > _FIT_WORTH_MENTIONING * fitted:
        advice = "--store fit suits them: they are far larger than the model uses."
    else:
        advice = (
            "--store raw suits them, unless training waits for decoding and the disk has room for pixels."
        )
    return [f"The images on disk, by --store: {costs}. This cache is {manifest.policies['store']}.", advice]
