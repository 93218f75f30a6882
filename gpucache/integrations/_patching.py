"""For libraries that have no hook where one is needed."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(module: Any, name: str, replacement: Any) -> Iterator[None]:
    """For the length of the block. A name that the module does not have is an AttributeError."""
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)
