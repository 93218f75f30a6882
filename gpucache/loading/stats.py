"""How long training has waited for data, and which stage is to blame."""

import warnings
from dataclasses import dataclass
from typing import Any

_NEGLIGIBLE_SHARE = 0.05
_WARN_AT_SHARE = 0.2
_WARN_AFTER_BATCHES = 50
_WARN_AFTER_SECONDS = 30.0
_ADVICE = {
    "read": "Reading is the slow stage: move the cache to a faster disk, or build it with --store fit.",
    "decode": "Decoding is the slow stage: raise num_threads, use DALI on a GPU, or use --store pixels.",
}


@dataclass
class Waits:
    """Seconds since the loader was made. A pass's first batch counts apart, since nothing overlaps it."""

    batches: int = 0
    startup: float = 0.0
    read: float = 0.0
    decode: float = 0.0
    training: float = 0.0
    warned: bool = False

    def add(self, *, read: float, decode: float, first: bool) -> None:
        self.batches += 1
        if first:
            self.startup += read + decode
        else:
            self.read += read
            self.decode += decode
        waited_long = self.read + self.decode >= _WARN_AFTER_SECONDS * _WARN_AT_SHARE
        has_seen_enough = waited_long and self.batches >= _WARN_AFTER_BATCHES
        if has_seen_enough and not self.warned and self.share > _WARN_AT_SHARE:
            self.warned = True
            advice = _ADVICE[self.bottleneck]
            warnings.warn(
                f"Training has waited for data {self.share:.0%} of the time. {advice}", stacklevel=3
            )

    @property
    def share(self) -> float:
        waited = self.read + self.decode
        return waited / (waited + self.training) if waited else 0.0

    @property
    def bottleneck(self) -> str:
        if self.share < _NEGLIGIBLE_SHARE:
            return "training"
        return "read" if self.read > self.decode else "decode"

    def summary(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "wait_share": self.share,
            "bottleneck": self.bottleneck,
            "startup_seconds": self.startup,
            "read_wait_seconds": self.read,
            "decode_wait_seconds": self.decode,
            "training_seconds": self.training,
        }
