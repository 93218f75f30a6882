import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Bytes

def normalise(
    pictures: list[Bytes], merge: int, factors: NDArray[np.float32], cells: NDArray[np.float32], /
) -> None:
    """As `Normaliser.normalise`, for upright ([pictures,] 3, height, width) arrays with any strides.

    `factors` is (channel, 2): each one's scale and shift.
    """
