"""Where a conversation's images go: at its markers, at its `<img>` tags, or else at its start."""

import re
from collections.abc import Mapping, Sequence

from gpucache.errors import RowError
from gpucache.sources.example import ImageRef, Turn

Images = tuple[ImageRef, ...]

# LLaVA's files set the marker on a line of its own; chat templates add their own separator.
_MARKER = re.compile(r"\n<image>\Z|<image>\n?")
_NUMBERED = re.compile(r"<\|?image[ _]?(\d+)\|?>")
_PATH_TAG = re.compile(r"<img>([^<>\n]*[./][^<>\n]+)</img>")  # Qwen-VL's
_PAIR_THEM = "give each marker its image, and each image a marker"


def resolve_markers(
    turns: list[Turn], images: Images, numbers: Sequence[int] = ()
) -> tuple[list[Turn], Images]:
    """Makes plain markers of those that name their image. `numbers` are the images' own, if they have any."""
    prompts = [part for turn in turns if turn.role != "assistant" for part in turn.parts]
    if None in prompts:
        return turns, images
    text = "\n".join(filter(None, prompts))
    if "<" not in text or "<image>" in text:
        return turns, images
    if paths := tuple(path.strip() for path in _PATH_TAG.findall(text)):
        if images and len(images) != len(paths):
            raise in_two_places()
        return _with_plain_markers(turns, _PATH_TAG), images or paths
    if mentioned := [int(number) for number in _NUMBERED.findall(text)]:
        first = 0 if 0 in mentioned else 1
        by_number = dict(zip(numbers or range(first, first + len(images)), images, strict=True))
        return _with_plain_markers(turns, _NUMBERED), in_order(mentioned, by_number)
    return turns, images


def in_order(mentioned: Sequence[int], by_number: Mapping[int, ImageRef]) -> Images:
    if set(mentioned) != by_number.keys():
        detail = f"it refers to the images {sorted(set(mentioned))}, and has {sorted(by_number)}"
        raise RowError("marker mismatch", f"{detail}; {_PAIR_THEM}")
    return tuple(by_number[number] for number in mentioned)


def place_images(turns: list[Turn], images: int) -> tuple[Turn, ...]:
    """Turn `<image>` markers into image parts. A marker in an answer is text."""
    has_typed_images = any(None in turn.parts for turn in turns)
    if not has_typed_images:
        turns = [turn if turn.role == "assistant" else split_at_markers(turn) for turn in turns]
    markers = sum(turn.parts.count(None) for turn in turns)
    first_user = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if images and not markers and first_user is not None:
        turn = turns[first_user]
        turns[first_user] = turn._replace(parts=(None,) * images + turn.parts)
    elif markers != images:
        raise RowError("marker mismatch", f"{markers} <image> markers for {images} images; {_PAIR_THEM}")
    return tuple(turns)


def split_at_markers(turn: Turn) -> Turn:
    if len(turn.parts) == 1 and turn.parts[0] and "<image>" not in turn.parts[0]:
        return turn
    parts: list[str | None] = []
    for text in turn.parts:
        for number, piece in enumerate(_MARKER.split(text or "")):
            if number > 0:
                parts.append(None)
            if piece:
                parts.append(piece)
    return turn._replace(parts=tuple(parts))


def in_two_places() -> RowError:
    detail = "it has other images in its messages than in its column; put all that the model is to see in one"
    return RowError("malformed row", detail)


def _with_plain_markers(turns: list[Turn], pattern: re.Pattern[str]) -> list[Turn]:
    def with_plain(turn: Turn) -> Turn:
        return turn._replace(parts=tuple(pattern.sub("<image>", part or "") for part in turn.parts))

    return [turn if turn.role == "assistant" else with_plain(turn) for turn in turns]
