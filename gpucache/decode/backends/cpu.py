"""The `cpu` backend: decodes on the calling thread, and uploads uint8."""

from collections.abc import Sequence

from gpucache.decode.backends.protocol import BackendOptions, Views
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.layout import Run
from gpucache.errors import DecodeError


class CpuBackend:
    name = "cpu"
    serial = False

    def __init__(self, options: BackendOptions) -> None:
        self._stream = options.stream
        self._decoder = HostDecoder(options.filter)

    def accepts(self, image: EncodedImage) -> bool:
        return True

    def decode(self, runs: Sequence[Run]) -> list[Views]:
        return [self._decode_run(run.images) for run in runs]

    def close(self) -> None:
        """Its buffers belong to the threads, and end with them."""

    def _decode_run(self, images: Sequence[EncodedImage]) -> Views:
        views = [self._stream.staging((len(images), *size, 4)) for size in images[0].view_sizes()]
        by_image = zip(*(view.numpy() for view in views), strict=True)
        all_steps = list(map(self._decoder.steps, images, by_image))
        for image, steps in zip(images, all_steps, strict=True):
            try:
                for step in steps:
                    step()
            except (ValueError, OSError, SyntaxError) as error:
                raise DecodeError(
                    f"An image of sample {image.sample_id} does not decode ({error}). "
                    "Run `gpucache verify --decode`."
                ) from error
        return [self._stream.upload(view) for view in views]
