"""Makes a batch in both ways, to see whether what has been learned of a processor is all there is to it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from gpucache._numbers import Size
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.expansion import expand_one
from gpucache.recipes.tasks.padding import decoder_only_batch
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.tokens import Segment
from gpucache.recipes.visions.learned import LearnedVision
from gpucache.sources.example import Example, Turn

# Each row's question, and the sizes of its pictures. White space beside an image may merge with its tokens.
_ROWS: list[tuple[tuple[str | None, ...], list[Size]]] = [
    (("Is\n", None, " like ", None, "\nthis?"), [(90, 60), (210, 701)]),
    (("Well?",), []),
    ((None, "What is this?"), [(640, 480)]),
]
_SAME_PIXELS = 1e-3  # the mean difference, after normalising


def difference_in_trial(encoder: TemplateEncoder, vision: LearnedVision, task: Supervised) -> str | None:
    """The first key that differs."""
    import torch

    rng = np.random.default_rng(0)
    arrays = [[rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes] for _, sizes in _ROWS]
    examples = [
        Example((Turn("user", question), Turn("assistant", ("A test.",))), images=(b"",) * len(sizes))
        for question, sizes in _ROWS
    ]
    texts = [encoder.renderer.render(example.turns, {}) for example in examples]
    theirs = encoder.processor(
        text=texts,
        images=[[Image.fromarray(array) for array in of_row] for of_row in arrays],
        padding=True,
        padding_side="right",
        add_special_tokens=encoder.adds_special_tokens(texts[0]),
        return_tensors="pt",
    )

    segments = [
        _segment(example, sizes, encoder, vision, task)
        for example, (_, sizes) in zip(examples, _ROWS, strict=True)
    ]
    sequences = [[segment] for segment in segments]
    width = max(len(segment.ids) for segment in segments)
    ours = vision.complete_batch(decoder_only_batch(sequences, width, task.pad_id), sequences)
    del ours["labels"]
    pictures = [[torch.from_numpy(array).permute(2, 0, 1) for array in of_row] for of_row in arrays]
    ours.update(vision.finisher("the cache")(pictures, [segment.geometries for segment in segments]))
    return next((key for key in {**theirs, **ours} if not _is_same(key, ours, theirs)), None)


def _segment(
    example: Example, sizes: list[Size], encoder: TemplateEncoder, vision: LearnedVision, task: Supervised
) -> Segment:
    """Without a stop that the template leaves out, which is the one way in which we differ on purpose."""
    tokens = encoder.encode(example, Counter(), adds_stops=False)
    expansion = expand_one(tokens, [vision.geometry(*size) for size in sizes], vision)
    (segment,) = task.cut(expansion).apply([tokens.ids])
    return segment


def _is_same(key: str, our_batch: Mapping[str, Any], their_batch: Mapping[str, Any]) -> bool:
    import torch

    if key not in our_batch or key not in their_batch:
        return False
    ours, theirs = torch.as_tensor(our_batch[key]), torch.as_tensor(their_batch[key])
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not theirs.is_floating_point() or not theirs.numel():
        return torch.equal(ours, theirs)
    return bool((ours - theirs).abs().mean() <= _SAME_PIXELS)
