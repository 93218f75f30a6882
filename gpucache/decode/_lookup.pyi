from typing import Any

from numpy.typing import NDArray

from gpucache._numbers import Bytes

def look_up(levels: Bytes, tables: NDArray[Any], out: NDArray[Any], /) -> None:
    """out[..., channel, frame, y, x] = tables[channel, levels[..., channel, 0, y, x]], for any strides."""
