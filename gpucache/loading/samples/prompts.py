"""A cache's records, each read as the prompt for its last answer."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucache._numbers import Bytes, Ints, starts_of
from gpucache.errors import OptionError
from gpucache.loading.samples.cached import CachedSamples
from gpucache.loading.samples.protocol import Fetched
from gpucache.store.index import IndexView
from gpucache.store.records import record_ids, record_prompt


@dataclass(frozen=True)
class PromptSamples(CachedSamples):
    def __post_init__(self) -> None:
        if self.cache.index.prompts is None:
            raise OptionError(
                f"{self.cache.folder} was built without prompts, as by an earlier release. Build it again "
                "with --overwrite, or make another with `gpucache build CACHE --out OTHER --model ...`."
            )

    def view(self, sample_ids: Ints) -> IndexView:
        """Only the record knows where a prompt's slots are. For its length, any places in order serve."""
        assert self.cache.index.prompts is not None
        view, prompts = self.cache.index.view(sample_ids), self.cache.index.prompts.take(sample_ids)
        number_in_sample = np.arange(len(view.slots)) - starts_of(view.samples["slots"])[view.slot_owner]
        in_prompt = number_in_sample < prompts["slots"][view.slot_owner]
        samples, slots = view.samples.copy(), view.slots[in_prompt]
        samples["length"], samples["slots"], samples["spans"] = prompts["length"], prompts["slots"], 0
        slots["position"] = number_in_sample[in_prompt]
        return dataclasses.replace(
            view,
            samples=samples,
            slots=slots,
            images=view.images[in_prompt],
            slot_owner=view.slot_owner[in_prompt],
            spans=view.spans[:0],
            span_owner=view.span_owner[:0],
        )

    def _read(self, sample_ids: Ints, view: IndexView) -> Fetched:
        prompts = list(map(_spelled_out, self.cache.records.read(view.samples)))
        slots = view.slots.copy()
        slots["position"] = [slot for prompt in prompts for slot in prompt.slots]  # in place of the stand-ins
        stored = [prompt.ids for prompt in prompts]
        fetched = self._samples(sample_ids, dataclasses.replace(view, slots=slots), stored)
        samples = (
            sample._replace(segment=sample.segment._replace(labels=prompt.answer), prompt=prompt.text)
            for sample, prompt in zip(fetched.unchecked, prompts, strict=True)
        )
        return Fetched(samples, fetched.check)


class _WholePrompt(NamedTuple):
    ids: Ints
    slots: Sequence[int]
    answer: Ints
    text: str | None


def _spelled_out(record: Bytes) -> _WholePrompt:
    """A stored prompt only points to what it has in common with its sample."""
    ids, prompt = record_ids(record).astype(np.int64), record_prompt(record)
    answer = ids[prompt.answer] if isinstance(prompt.answer, slice) else prompt.answer
    return _WholePrompt(
        ids=np.concatenate([ids[: prompt.shared], np.array(prompt.rest, np.int64)]),
        slots=prompt.slots,
        answer=np.array(answer, np.int64),
        text=prompt.text,
    )
