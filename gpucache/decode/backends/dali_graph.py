"""DALI's graph, its decoder's settings, and the inputs that it is fed."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucache.decode.backends.dali_install import installed_build
from gpucache.decode.backends.dali_memory import buffer_arguments
from gpucache.decode.jobs import EncodedImage, Shape, crops, passes_for, shape_of
from gpucache.recipes.geometry import REMEMBERED_SIZES, Filter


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


class Chain(NamedTuple):
    """A graph decodes, resizes so many times, and returns the last so many results."""

    resizes: int
    outputs: int
    crops: bool = False  # which takes three inputs for each pass in place of one

    @property
    def fields(self) -> tuple[str, ...]:
        return _PassInputs._fields if self.crops else ("size",)

    def extended_for(self, images: Sequence[EncodedImage]) -> "Chain":
        geometries = {id(image.geometry): image.geometry for image in images}.values()
        return Chain(
            resizes=max(self.resizes, *(len(geometry.resizes) for geometry in geometries)),
            outputs=max(self.outputs, *(geometry.outputs for geometry in geometries)),
            crops=self.crops or any(crops(geometry) for geometry in geometries),
        )


class _PassInputs(NamedTuple):
    """What one `fn.resize` takes for one image, each as (down, across)."""

    size: list[float]
    roi_start: list[float]
    roi_end: list[float]


def has_hardware_decoder(capability: tuple[int, int]) -> bool:
    """A100, A800 and A30 (8.0), and Hopper and later. Not the A10 (8.6)."""
    return capability == (8, 0) or capability >= (9, 0)


def mixed_arguments(tuning: Tuning, largest_pixels: int) -> dict[str, Any]:
    return {
        **dataclasses.asdict(tuning),
        **buffer_arguments(largest_pixels),
        "device": "mixed",
        "affine": False,  # pinned threads collide when ranks share a host
        "jpeg_fancy_upsampling": installed_build().smooths_chroma,
    }


def define_graph(chain: Chain, filter: Filter, decoder: dict[str, Any]) -> list[Any]:
    """The graph's outputs. Each resize is two operators, one for each pass."""
    from nvidia.dali import fn, types

    kernels = {
        "bilinear": types.INTERP_LINEAR,
        "bicubic": types.INTERP_CUBIC,
        "lanczos": types.INTERP_LANCZOS3,
    }
    # The finishing stage applies EXIF orientation. Older versions never do, and reject the argument.
    if "adjust_orientation" in inspect.signature(fn.decoders.image).parameters:
        decoder = {**decoder, "adjust_orientation": False}
    encoded = fn.external_source(name="encoded", no_copy=True)
    pictures = fn.decoders.image(encoded, output_type=types.RGB, **decoder)
    after_each_pass = []
    for number in range(2 * chain.resizes):
        inputs = {name: fn.external_source(name=f"{name}{number}") for name in chain.fields}
        pictures = fn.resize(
            pictures, **inputs, roi_relative=True, interp_type=kernels[filter], antialias=True
        )
        after_each_pass.append(pictures)
    after_each_resize = after_each_pass[1::2]
    return after_each_resize[-chain.outputs :]


def graph_inputs(chain: Chain, images: Sequence[EncodedImage]) -> dict[str, Any]:
    """For each external source of the graph, by name, its values for these images."""
    from nvidia.dali.tensors import TensorCPU

    # DALI would ask each array whether it is one of several other things.
    inputs: dict[str, Any] = {"encoded": [TensorCPU(image.data) for image in images]}
    by_image = [_pass_inputs(shape_of(image), chain.resizes) for image in images]
    table = np.array(by_image)  # image, pass, field, axis
    for number in range(2 * chain.resizes):
        for field, name in enumerate(chain.fields):
            inputs[f"{name}{number}"] = np.ascontiguousarray(table[:, number, field])
    return inputs


@functools.lru_cache(REMEMBERED_SIZES)
def _pass_inputs(shape: Shape, resizes_in_graph: int) -> NDArray[np.float32]:
    height, width, _, resizes = shape
    size: list[float] = [height, width]
    inputs = []
    for resize in passes_for(*shape):
        for one_pass in resize:
            size, start, stop = size.copy(), [0.0, 0.0], [1.0, 1.0]
            size[one_pass.axis] = one_pass.size
            start[one_pass.axis] = one_pass.start
            stop[one_pass.axis] = one_pass.stop
            inputs.append(_PassInputs(size, start, stop))
    # The outputs are at the graph's end, so an image with fewer resizes must idle on the way. It does so
    # after its first resize, when a large photograph has become small.
    first_resize, later_resizes = inputs[:2], inputs[2:]
    idle = _PassInputs(first_resize[-1].size, [0.0, 0.0], [1.0, 1.0])
    idle_resizes = resizes_in_graph - len(resizes)
    idle_passes = [idle, idle] * idle_resizes  # a resize is two passes
    return np.array(first_resize + idle_passes + later_resizes, np.float32)
