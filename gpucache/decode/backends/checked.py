"""A backend that is checked against another before it is trusted, and replaced by it when it fails."""

import threading
import warnings
from collections.abc import Sequence

from gpucache.decode.backends.probes import probe_images
from gpucache.decode.backends.protocol import Backend, RunImages, Views
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.views import as_tensor
from gpucache.errors import DecodeError

GPU_TOLERANCE = 3.0  # levels of 255, as the mean over an image
# A failure can cost a restart of the backend, so one that keeps failing is slower than none.
_MOST_FAILURES_IN_A_ROW = 3


class CheckedBackend:
    """Before its first batch, the candidate must match the reference on the probes.

    If it does not, the reference takes over with a warning; without `may_fall_back` that is a DecodeError.
    A call that fails later is redone by the reference, with a warning.
    """

    def __init__(self, candidate: Backend, reference: Backend, *, may_fall_back: bool) -> None:
        self._candidate = candidate
        self._reference = reference
        self._may_fall_back = may_fall_back
        self._lock = threading.Lock()  # over the changes to the state below
        self._checked = False
        self._abandoned = False
        self._failures_in_a_row = 0

    @property
    def name(self) -> str:
        return self._reference.name if self._abandoned else self._candidate.name

    @property
    def serial(self) -> bool:
        return self._candidate.serial

    def accepts(self, image: EncodedImage) -> bool:
        # Refused images go straight to the reference, on all of its threads.
        return not self._abandoned and self._candidate.accepts(image)

    def decode(self, runs: Sequence[RunImages]) -> list[Views]:
        with self._lock:
            if not self._checked:
                if fault := self._fault_on_probes(runs):
                    self._abandon(fault)
                self._checked = True
        if self._abandoned:
            return self._reference.decode(runs)
        try:
            decoded = self._candidate.decode(runs)
        except Exception as error:  # a native library raises many kinds
            failure = str(error)
        else:
            self._failures_in_a_row = 0
            return decoded
        # Outside the handler, whose traceback would keep the candidate's memory from being released.
        with self._lock:
            self._note_failure(runs, failure)
        return self._reference.decode(runs)

    def close(self) -> None:
        self._candidate.close()

    def _fault_on_probes(self, runs: Sequence[RunImages]) -> str | None:
        images = [image for run in runs for image in run]
        probes = [[probe] for probe in probe_images(like=images)]
        try:
            decoded = self._candidate.decode(probes)
        except Exception as error:  # and so does importing one
            return f"failed to start: {error}"
        difference = max(map(_worst_difference, decoded, self._reference.decode(probes)))
        if difference > GPU_TOLERANCE:
            return f"is {difference:.1f} levels off the CPU's pixels on a test picture"
        return None

    def _note_failure(self, runs: Sequence[RunImages], failure: str) -> None:
        samples = sorted({image.sample_id for run in runs for image in run})
        warnings.warn(
            f"The {self._candidate.name} backend failed on samples {samples}, which were redone on the CPU: "
            f"{failure}",
            stacklevel=1,
        )
        self._failures_in_a_row += 1
        if self._may_fall_back and self._failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
            self._abandon(f"failed {_MOST_FAILURES_IN_A_ROW} times in a row")

    def _abandon(self, fault: str) -> None:
        if self._candidate.serial or not self._checked:  # otherwise another thread may be inside it
            self._candidate.close()
        message = f"The {self._candidate.name} backend {fault}."
        if not self._may_fall_back:
            raise DecodeError(f"{message} Run `gpucache doctor`, or use backend={self._reference.name!r}.")
        self._abandoned = True
        warnings.warn(f"{message} Decoding on the CPU instead; `gpucache doctor` may say why.", stacklevel=1)


def _worst_difference(views: Views, expected_views: Views) -> float:
    return max(
        (as_tensor(view)[..., :3].float() - as_tensor(expected)[..., :3]).abs().mean().item()
        for view, expected in zip(views, expected_views, strict=True)
    )
