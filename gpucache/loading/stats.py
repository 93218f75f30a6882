"""How long training has waited for data, and which stage is to blame."""

import warnings
from dataclasses import dataclass
from typing import Any

_WARN_AT_SHARE = 0.2
_WARN_AFTER_BATCHES = 50
_WARN_AFTER_SECONDS = 30.0
_ADVICE = {
    "read": "Reading is the slow stage: move the cache to a faster disk, or build it with --store fit.",
    "decode": "Decoding is the slow stage: raise num_threads, use DALI on a GPU, or build with --store fit.",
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
            self.read, self.decode = self.read + read, self.decode + decode
        if (
            self.warned
            or self.batches < _WARN_AFTER_BATCHES
            or self.read + self.decode < _WARN_AFTER_SECONDS * _WARN_AT_SHARE
        ):
            return
        stats = self.summary()
        if stats["wait_share"] > _WARN_AT_SHARE:
            self.warned = True
            share, advice = stats["wait_share"], _ADVICE[stats["bottleneck"]]
            warnings.warn(f"Training has waited for data {share:.0%} of the time. {advice}", stacklevel=3)

    def summary(self) -> dict[str, Any]:
        waited = self.read + self.decode
        share = waited / (waited + self.training) if waited else 0.0
        return {
            "batches": self.batches,
            "wait_share": share,
            "bottleneck": "training" if share < 0.05 else "read" if self.read > self.decode else "decode",
            "startup_seconds": self.startup,
            "read_wait_seconds": self.read,
            "decode_wait_seconds": self.decode,
            "training_seconds": self.training,
        }
