"""The `cpu` backend: decodes on the calling thread, so that only uint8 goes to the device."""

from collections.abc import Sequence

from gpucache._numbers import Bytes
from gpucache.decode.backends.protocol import BackendOptions, RunImages, Views
from gpucache.decode.buffers import for_pictures
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import EncodedImage, shape_of
from gpucache.decode.routes import plain_crop
from gpucache.decode.views import LoosePictures
from gpucache.errors import DecodeError
from gpucache.store.planes import is_planes, planes_of


class CpuBackend:
    name = "cpu"
    serial = False

    def __init__(self, options: BackendOptions) -> None:
        self._stream = options.stream
        self._decoder = HostDecoder(options.filter)

    def accepts(self, image: EncodedImage) -> bool:
        return True

    def decode(self, runs: Sequence[RunImages]) -> list[Views]:
        return [self._decode_run(run) for run in runs]

    def close(self) -> None:
        """Its buffers belong to the threads, and end with them."""

    def _decode_run(self, images: RunImages) -> Views:
        ready = list(map(_ready_planes, images))
        if any(planes is not None for planes in ready):
            all_planes = [
                self._decoded_planes(image) if planes is None else planes
                for image, planes in zip(images, ready, strict=True)
            ]
            return [LoosePictures(all_planes, self._stream)]
        views = [self._stream.staging((len(images), *size, 4)) for size in images[0].view_sizes()]
        self._decode_into(images, [view.numpy() for view in views])
        return [self._stream.upload(view) for view in views]

    def _decoded_planes(self, image: EncodedImage) -> Bytes:
        """For one that must be resized, in a run of others that need not."""
        ((height, width),) = image.view_sizes()
        pixels = for_pictures(height * width * 4).reshape(height, width, 4)
        self._decode_into([image], [pixels[None]])
        return pixels.transpose(2, 0, 1)[:3]

    def _decode_into(self, images: Sequence[EncodedImage], blocks: Sequence[Bytes]) -> None:
        all_steps = list(map(self._decoder.steps, images, self._decoder.views_in(blocks)))
        for image, steps in zip(images, all_steps, strict=True):
            try:
                for step in steps:
                    step()
            except (ValueError, OSError, SyntaxError) as error:
                raise DecodeError(
                    f"An image of sample {image.sample_id} does not decode ({error}). "
                    "Run `gpucache verify --decode`."
                ) from error


def _ready_planes(image: EncodedImage) -> Bytes | None:
    """If it is stored as planes, and needs a crop at most."""
    if not is_planes(image.data) or (crop := plain_crop(shape_of(image))) is None:
        return None
    return planes_of(image.data)[:, crop[0], crop[1]]
