"""The table of backends, and the choice among them."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpucache.decode.backends import dali_install
from gpucache.decode.backends.checked import CheckedBackend
from gpucache.decode.backends.cpu import CpuBackend
from gpucache.decode.backends.dali import DaliBackend
from gpucache.decode.backends.protocol import Backend, BackendOptions
from gpucache.errors import DecodeError

logger = logging.getLogger("gpucache")

AUTO = "auto"
REFERENCE = "cpu"  # checks the others, and stands in for them


@dataclass(frozen=True, kw_only=True)
class BackendKind:
    open: Callable[[BackendOptions], Backend]
    automatic_on: tuple[str, ...] = ()  # the types of device on which "auto" prefers it to the reference
    missing: Callable[[], str | None] = lambda: None  # what must be installed first, and how


# In the order in which "auto" tries them.
BACKENDS = {
    "dali": BackendKind(open=DaliBackend, automatic_on=("cuda",), missing=dali_install.missing),
    REFERENCE: BackendKind(open=CpuBackend),
}


def installed_backends() -> list[str]:
    """The reference comes first."""
    others = [name for name, kind in BACKENDS.items() if name != REFERENCE and kind.missing() is None]
    return [REFERENCE, *others]


def automatic_backend(device: torch.device) -> tuple[str, str]:
    """The backend's name, and the reason for it."""
    reason = f"the device is {device.type}"
    for name, kind in BACKENDS.items():
        if device.type not in kind.automatic_on:
            continue
        missing = kind.missing()
        if missing is None:
            return name, f"it is installed and the device is {device.type}"
        reason = f"the {name} backend needs {missing}"
    return REFERENCE, reason


def open_backends(choice: str, options: BackendOptions) -> tuple[Backend, Backend]:
    """The chosen backend, and the reference for the images that it refuses."""
    name = choice
    if choice == AUTO:
        name, reason = automatic_backend(options.stream.device)
        log_once(f"Decoding with the {name} backend, because {reason}.")
    reference = BACKENDS[REFERENCE].open(options)
    if name == REFERENCE:
        return reference, reference
    kind = BACKENDS[name]
    if missing := kind.missing():
        raise DecodeError(f"backend={name!r} needs {missing}")
    return CheckedBackend(kind.open(options), reference, may_fall_back=choice == AUTO), reference


@functools.cache
def log_once(message: str) -> None:
    logger.info(message)
