"""Whether DALI is installed, which build it is, and which one would suit torch."""

from importlib.util import find_spec
from typing import NamedTuple

import torch


class Build(NamedTuple):
    version: str
    cuda: tuple[int, int]

    @property
    def smooths_chroma(self) -> bool:
        """nvJPEG before 12.1 repeats a subsampled JPEG's colours, where libjpeg interpolates them."""
        return self.cuda >= (12, 1)


def missing() -> str | None:
    if find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None:
        return None
    return f"NVIDIA DALI: {install_command()}"


def install_command() -> str:
    major = (torch.version.cuda or "12").split(".")[0]
    return f"pip install nvidia-dali-cuda{major}0"


def installed_build() -> Build:
    import nvidia.dali

    digits = str(nvidia.dali.__cuda_version__)  # 11.8.89 is 11889
    return Build(nvidia.dali.__version__, cuda=(int(digits[:2]), int(digits[2])))
