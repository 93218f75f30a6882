"""Pictures at their own size, for a stock processor to finish."""

import itertools
from collections.abc import Sequence

import torch

from gpucache.decode.backends.protocol import BackendOptions
from gpucache.decode.backends.table import open_backends
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.views import as_tensor, upright


class WholeDecoder:
    def __init__(self, backend: str, options: BackendOptions) -> None:
        self.chosen, self._reference = open_backends(backend, options)

    def decode(self, images: Sequence[EncodedImage]) -> list[torch.Tensor]:
        """Upright uint8 pictures, channels first. Their geometry must leave them as they are."""
        accepted = [self.chosen.accepts(image) for image in images]
        for_chosen = [[image] for image in itertools.compress(images, accepted)]
        from_chosen = iter(self.chosen.decode(for_chosen) if for_chosen else ())
        pictures = []
        for image, is_accepted in zip(images, accepted, strict=True):
            (view,) = next(from_chosen) if is_accepted else self._reference.decode([[image]])[0]
            picture = upright(as_tensor(view), image.orientation)[0]
            pictures.append(picture[..., :3].permute(2, 0, 1).contiguous())
        return pictures
