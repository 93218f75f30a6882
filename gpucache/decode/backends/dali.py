"""The DALI backend: decoding and resizing on the GPU, or the same graph on CPU operators."""

import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpucache.decode.jobs import EncodedImage, Run, passes
from gpucache.recipes.geometry import Filter

MAX_BATCH = 64
# DALI's memory pools only grow, so one call decodes at most this many pixels.
MAX_PIXELS = 64_000_000


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Arguments of the `mixed` decoder."""

    hw_decoder_load: float
    hybrid_huffman_threshold: int

    @classmethod
    def for_card(cls, capability: tuple[int, int]) -> "Tuning":
        if has_hardware_decoder(capability):
            return cls(hw_decoder_load=0.75, hybrid_huffman_threshold=250_000)
        # Below the threshold entropy decoding stays on CPU threads, which a card like the A10 is short of.
        return cls(hw_decoder_load=0.0, hybrid_huffman_threshold=100_000)


def has_hardware_decoder(capability: tuple[int, int]) -> bool:
    """A100, A800 and A30 (8.0), and Hopper and later. Not the A10 (8.6)."""
    return capability == (8, 0) or capability >= (9, 0)


def installed_build() -> tuple[str, tuple[int, int]]:
    """DALI's version, and its CUDA's."""
    import nvidia.dali

    digits = str(nvidia.dali.__cuda_version__)  # 11.8.89 is 11889
    return nvidia.dali.__version__, (int(digits[:2]), int(digits[2]))


def mixed_arguments(tuning: Tuning, largest: tuple[int, int]) -> dict[str, Any]:
    """Buffers are sized for the largest picture that will come, so that none is reallocated in a step."""
    height, width = largest
    return {
        **dataclasses.asdict(tuning),
        "device": "mixed",
        "affine": False,  # pinned threads collide when ranks share a host
        "device_memory_padding": min(height * width, MAX_PIXELS // 4) * 6,
        "host_memory_padding": min(height * width, MAX_PIXELS // 4) * 3,
        "preallocate_height_hint": height,
        "preallocate_width_hint": width,
        "jpeg_fancy_upsampling": installed_build()[1] >= (12, 1),
    }


def define_graph(depth: int, outputs: int, filter: Filter, decoder: dict[str, Any]) -> list[Any]:
    """Decode, then `depth` resizes of two passes each. The last `outputs` resizes are returned."""
    from nvidia.dali import fn, types

    kernels = {
        "bilinear": types.INTERP_LINEAR,
        "bicubic": types.INTERP_CUBIC,
        "lanczos": types.INTERP_LANCZOS3,
    }
    # The finishing stage applies EXIF orientation. Older versions never do, and reject the argument.
    if "adjust_orientation" in inspect.signature(fn.decoders.image).parameters:
        decoder = {**decoder, "adjust_orientation": False}
    images = fn.decoders.image(
        fn.external_source(name="encoded", no_copy=True), output_type=types.RGB, **decoder
    )
    results = []
    for number in range(2 * depth):
        size, start, stop = (fn.external_source(name=f"{name}{number}") for name in ("size", "start", "stop"))
        images = fn.resize(
            images,
            size=size,
            roi_start=start,
            roi_end=stop,
            roi_relative=True,
            interp_type=kernels[filter],
            antialias=True,
        )
        results.append(images)
    return results[1::2][-outputs:]


class DaliBackend:
    """Not thread-safe. The graph is as deep as the longest chain of resizes seen so far."""

    def __init__(
        self,
        filter: Filter,
        device: torch.device,
        threads: int,
        largest: tuple[int, int],
        tuning: Tuning | None = None,
    ) -> None:
        self._filter = filter
        self._device = device
        self._threads = threads
        self._decoder: dict[str, Any] = {"device": "cpu"}
        if device.type == "cuda":
            self._decoder = mixed_arguments(
                tuning or Tuning.for_card(torch.cuda.get_device_capability(device)), largest
            )
        self._depth = self._outputs = 1
        self._pipeline: Any = self._build()

    def decode(self, runs: Sequence[Run]) -> list[list[torch.Tensor]]:
        """For each run, one uint8 (images, height, width, 3) tensor per view, owned by torch."""
        tensors = [
            [
                torch.empty((len(run.images), *size, 3), dtype=torch.uint8, device=self._device)
                for size in run.images[0].view_sizes()
            ]
            for run in runs
        ]
        work = [
            (image, [view[number] for view in views])
            for run, views in zip(runs, tensors, strict=True)
            for number, image in enumerate(run.images)
        ]
        start = pixels = 0
        for stop, (image, _) in enumerate(work):
            pixels += image.height * image.width
            if stop > start and (stop - start == MAX_BATCH or pixels > MAX_PIXELS):
                self._decode_into(work[start:stop])
                start, pixels = stop, image.height * image.width
        self._decode_into(work[start:])
        return tensors

    def _decode_into(self, work: Sequence[tuple[EncodedImage, list[torch.Tensor]]]) -> None:
        from nvidia.dali.plugin.pytorch import feed_ndarray

        results = self._run([image for image, _ in work])
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        for number, (_, views) in enumerate(work):
            for result, view in zip(results[-len(views) :], views, strict=True):
                feed_ndarray(result[number], view, cuda_stream=stream)
        if stream is not None:
            stream.synchronize()  # the next run overwrites DALI's buffers

    def _run(self, images: Sequence[EncodedImage]) -> Any:
        depth = max(len(image.geometry.resizes) for image in images)
        outputs = max(image.geometry.outputs for image in images)
        if self._pipeline is None or depth > self._depth or outputs > self._outputs:
            self._depth, self._outputs = max(depth, self._depth), max(outputs, self._outputs)
            self._pipeline = None  # frees the old one's memory first
            self._pipeline = self._build()
        # After one failure DALI 1.x refuses all work, so the pipeline is kept only if this run succeeds.
        pipeline, self._pipeline = self._pipeline, None
        pipeline.feed_input("encoded", [image.data for image in images])
        arguments = np.array([_arguments(image, self._depth) for image in images], np.float32)
        for number in range(2 * self._depth):
            for column, name in enumerate(("size", "start", "stop")):
                pipeline.feed_input(f"{name}{number}", np.ascontiguousarray(arguments[:, number, column]))
        results = pipeline.run()
        self._pipeline = pipeline
        return results

    def _build(self) -> Any:
        from nvidia.dali import Pipeline

        # Synchronous, because the loader's own prefetching overlaps it with the training step.
        pipeline = Pipeline(
            batch_size=MAX_BATCH,
            num_threads=self._threads,
            device_id=self._device.index if self._device.type == "cuda" else None,
            seed=0,
            exec_async=False,
            exec_pipelined=False,
            prefetch_queue_depth=1,
        )
        with pipeline:
            pipeline.set_outputs(*define_graph(self._depth, self._outputs, self._filter, self._decoder))
        pipeline.build()
        return pipeline


def _arguments(image: EncodedImage, depth: int) -> list[tuple[list[float], ...]]:
    """Each pass's size, start and stop. A short chain idles after its first resize, where that is cheap."""
    size: list[float] = [image.height, image.width]
    arguments: list[tuple[list[float], ...]] = []
    for both in passes(image):
        for along in both:
            size, start, stop = size.copy(), [0.0, 0.0], [1.0, 1.0]
            size[along.axis], start[along.axis], stop[along.axis] = along[1:]
            arguments.append((size, start, stop))
    idle = (arguments[1][0], [0.0, 0.0], [1.0, 1.0])
    return [*arguments[:2], *[idle] * (2 * depth - len(arguments)), *arguments[2:]]
