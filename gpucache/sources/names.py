"""Keys are compared without regard to case, spaces and hyphens."""

import functools
import re


@functools.lru_cache(maxsize=4096, typed=True)
def normalise(key: object) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key).strip("\ufeff"))
    return "_".join(words.lower().replace("-", " ").replace("_", " ").split())
