"""Text for terminals."""

import re
import sys

# Control characters, the overrides of text direction, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOUNS = "row|image|sample|token|turn|answer|call|text|animation|member|group|key|prompt"
_FIRST_PLURAL = re.compile(rf"\A((?:\w+ ){{0,2}}?)({_NOUNS})s\b( were| have| are)?")
_SINGULAR = {" were": " was", " have": " has", " are": " is"}


def visible(text: str) -> str:
    """Text from a dataset, with whatever would steer a terminal spelled out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    """`visible`, and within what the locale can print."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible(text).encode(encoding, "backslashreplace").decode(encoding)


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, things: str) -> str:
    """As in "2 rows have", and "1 row has". The first plural among the first few words is the counted one."""
    if count == 1:
        things = _FIRST_PLURAL.sub(lambda match: f"{match[1]}{match[2]}{_SINGULAR.get(match[3], '')}", things)
    return f"{count:,} {things}"
