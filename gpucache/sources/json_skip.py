"""Finds where a JSON value ends without parsing or holding it, for a row that is past a limit."""

import re

import numpy as np

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[[ord("["), ord("{")]] = 1
_DEPTH_CHANGE[[ord("]"), ord("}")]] = -1


class ValueEnd:
    """Give `find` the text of an object, an array or a string, piece by piece."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._in_escape = False

    def find(self, text: str) -> int | None:
        """The place after the value's last character, if that is in this piece."""
        if self._in_escape:
            text = " " + text[1:]
        text = _ESCAPE.sub("  ", text)
        self._in_escape = text.endswith("\\")
        if '"' not in text and (self._in_string or ("]" not in text and "}" not in text)):
            self._depth += 0 if self._in_string else text.count("[") + text.count("{")
            return None
        codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
        # Not `logical_xor.accumulate`, which NumPy 1.24 gets wrong. Only the count's parity matters.
        quotes = (codes == ord('"')).cumsum(dtype=np.uint8)
        in_string = (quotes % 2 == 1) ^ self._in_string
        depths = self._depth + np.where(in_string, 0, _DEPTH_CHANGE[codes]).cumsum(dtype=np.int64)
        self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
        ends = np.flatnonzero((depths == 0) & ~in_string)
        return int(ends[0]) + 1 if len(ends) else None
