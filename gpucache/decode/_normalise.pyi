import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Bytes

def normalise(levels: Bytes, factors: NDArray[np.float32], out: NDArray[np.float32], /) -> None:
    """As `Normaliser.normalise`. `factors` is (channel, 2): each one's scale and shift."""
