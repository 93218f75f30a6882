"""Attention masks for packs, made on the training device because they grow with the square of the length."""

import torch

from gpucache.decode.stream import SideStream
from gpucache.recipes.tasks.packing import MaskSpec


def attention_masks(spec: MaskSpec, stream: SideStream, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """For each kind of layer, (sequences, 1, queries, keys). Additive, as eager attention needs them."""
    segments, images = (stream.upload(torch.from_numpy(array)) for array in (spec.segments, spec.images))
    places = torch.arange(segments.shape[1], device=stream.device)
    same_segment = segments[:, :, None] == segments[:, None, :]
    same_image = (images[:, :, None] == images[:, None, :]) & (images[:, :, None] > 0)
    causal = same_segment & (places[None, :] <= places[:, None])
    with_images = causal | (same_segment & same_image)
    within_window = places[None, :] > places[:, None] - spec.window

    def additive(seen: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros(seen.shape, dtype=dtype, device=stream.device)
        return mask.masked_fill_(~seen, torch.finfo(dtype).min).unsqueeze(1)

    return {
        "full_attention": additive(with_images if spec.images_in_full_layers else causal),
        "sliding_attention": additive(with_images & within_window),
    }
