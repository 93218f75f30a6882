"""The `dali` backend: decoding and resizing on the GPU, or the same graph on CPU operators."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from gpucache.decode.backends.dali_graph import Chain, Tuning, define_graph, graph_inputs, mixed_arguments
from gpucache.decode.backends.dali_memory import MOST_IMAGES_PER_CALL, decoder_threads, split_into_calls
from gpucache.decode.backends.protocol import BackendOptions, RunImages, Views
from gpucache.decode.jobs import EncodedImage
from gpucache.store.planes import is_planes

# DALI repeats a picture's edge where Pillow ignores it, which shows in pictures that are nearly all edge.
_SHORTEST_EDGE = 32


class DaliBackend:
    """Building a pipeline holds the GIL, so it waits until the images show how long a chain they need."""

    name = "dali"
    serial = True

    def __init__(self, options: BackendOptions, tuning: Tuning | None = None) -> None:
        self._options = options
        self._device = options.stream.device
        self._tuning = tuning
        self._chain = Chain(resizes=1, outputs=1)
        self._pipeline: Any = None
        self._holds_memory = False

    def accepts(self, image: EncodedImage) -> bool:
        is_giant = image.height * image.width > self._options.largest_pixels
        return not is_giant and not is_planes(image.data) and min(image.height, image.width) >= _SHORTEST_EDGE

    def decode(self, runs: Sequence[RunImages]) -> list[Views]:
        images = [image for run in runs for image in run]
        chain = self._chain.extended_for(images)
        if chain != self._chain:
            self._chain = chain
            self._pipeline = None
        first, *others = (run[0].view_sizes() for run in runs)
        if len(first) == 1 and all(other == first for other in others):
            block = self._decode_to_one_size(images)
            return [[view] for view in block.split_with_sizes([len(run) for run in runs])]
        decoded = [self._empty_views(run) for run in runs]
        targets = (of_image for views in decoded for of_image in zip(*views, strict=True))
        for call in split_into_calls(images):
            self._copy_out(_image_by_image(self._run(images[call]), targets))
        return list(decoded)

    def close(self) -> None:
        self._pipeline = None
        if self._holds_memory:
            from nvidia.dali import backend

            # A pipeline's memory returns to DALI's pools, where neither torch nor NCCL can use it.
            backend.ReleaseUnusedMemory()
            self._holds_memory = False

    def _decode_to_one_size(self, images: Sequence[EncodedImage]) -> torch.Tensor:
        """Then a call's pictures can leave DALI in one copy."""
        (block,) = self._empty_views(images)
        for call in split_into_calls(images):
            pictures = self._run(images[call])[-1]
            if pictures.is_dense_tensor():
                self._copy_out([(pictures.as_tensor(), block[call])])
            else:
                self._copy_out(zip(pictures, block[call], strict=True))
        return block

    def _empty_views(self, images: Sequence[EncodedImage]) -> list[torch.Tensor]:
        """For images whose views have the same sizes."""
        return [
            torch.empty((len(images), height, width, 3), dtype=torch.uint8, device=self._device)
            for height, width in images[0].view_sizes()
        ]

    def _run(self, images: Sequence[EncodedImage]) -> Sequence[Any]:
        if self._pipeline is None:
            self._pipeline = self._build()
        try:
            for name, values in graph_inputs(self._chain, images).items():
                self._pipeline.feed_input(name, values)
            outputs: Sequence[Any] = self._pipeline.run()
        except BaseException:
            self._pipeline = None  # after one failure DALI 1.x refuses all work
            raise
        return outputs

    def _copy_out(self, copies: Iterable[tuple[Any, torch.Tensor]]) -> None:
        """From DALI's memory into torch's."""
        from nvidia.dali.plugin.pytorch import feed_ndarray

        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        for output, view in copies:
            feed_ndarray(output, view, cuda_stream=stream)
        if stream is not None:
            stream.synchronize()  # the next run overwrites DALI's buffers

    def _build(self) -> Any:
        from nvidia.dali import Pipeline

        options = self._options
        device_id = None
        decoder: dict[str, Any] = {"device": "cpu"}
        if self._device.type == "cuda":
            device_id = self._device.index
            tuning = self._tuning or Tuning.for_card(torch.cuda.get_device_capability(self._device))
            decoder = mixed_arguments(tuning, options.largest_pixels)
        # Synchronous, because the loader's own prefetching overlaps it with the training step.
        pipeline = Pipeline(
            batch_size=MOST_IMAGES_PER_CALL,
            num_threads=decoder_threads(options.threads, options.largest_pixels),
            device_id=device_id,
            seed=0,
            exec_async=False,
            exec_pipelined=False,
            prefetch_queue_depth=1,
        )
        # Its check that `run` is not mixed with `schedule_run` defines a class each time, four times a run.
        pipeline._check_api_type_scope = contextlib.nullcontext  # noqa: SLF001
        with pipeline:
            pipeline.set_outputs(*define_graph(self._chain, options.filter, decoder))
        self._holds_memory = True
        pipeline.build()
        return pipeline


def _image_by_image(
    outputs: Sequence[Any], targets: Iterator[Sequence[torch.Tensor]]
) -> Iterator[tuple[Any, torch.Tensor]]:
    """An image with fewer views than the graph has outputs takes the last ones."""
    for number in range(len(outputs[0])):
        views = next(targets)
        for output, view in zip(outputs[-len(views) :], views, strict=True):
            yield output[number], view
