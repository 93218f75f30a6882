"""A record: one sample's token IDs and its example's text, as a msgpack array."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Bytes

TokenIds = NDArray[np.integer[Any]]
_DTYPES: dict[int, np.dtype[Any]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


def pack_record(ids: TokenIds, text: Mapping[str, object]) -> bytes:
    width = 2 if ids.max(initial=0) < 1 << 16 else 4
    # The text is packed apart, so that training does not pay for parsing it.
    record: bytes = msgpack.packb([width, ids.astype(_DTYPES[width]).tobytes(), msgpack.packb(text)])
    return record


def record_ids(record: Bytes) -> TokenIds:
    width, ids, _ = msgpack.unpackb(record)
    return np.frombuffer(ids, _DTYPES[width])


def record_text(record: Bytes) -> dict[str, Any]:
    text: dict[str, Any] = msgpack.unpackb(msgpack.unpackb(record)[2])
    return text
