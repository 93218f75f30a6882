"""A preference pair as one record: the prompt, the chosen answer and the rejected one, end to end.

An empty span marks where each answer begins. The slots are all in the prompt.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpucache._numbers import Flags, Ints
from gpucache.store.index import IndexView

Spans = Sequence[Sequence[int]]
CHOSEN_HEADING, REJECTED_HEADING = "\n(chosen) ", "\n(rejected) "  # wherever a pair is shown


class Sides(NamedTuple):
    """Of some pairs, each side as if it were a sample."""

    chosen: IndexView
    rejected: IndexView
    prompt_length: Ints


def spans_of_pair(prompt_length: int, chosen_length: int, chosen: Spans, rejected: Spans) -> Spans:
    """`chosen_length` and each side's spans count from the start of the prompt."""
    shift = chosen_length - prompt_length
    moved = [(start + shift, end + shift) for start, end in rejected]
    return [(prompt_length, prompt_length), *chosen, (chosen_length, chosen_length), *moved]


def sides_of(view: IndexView) -> Sides:
    is_mark = view.spans["start"] == view.spans["end"]
    prompt_length, chosen_length = view.spans["start"][is_mark].reshape(-1, 2).T
    is_of_chosen = is_mark.cumsum() % 2 == 1
    shift = chosen_length - prompt_length
    chosen = _side(view, chosen_length, is_of_chosen & ~is_mark)
    rejected = _side(view, view.samples["length"] - shift, ~is_of_chosen & ~is_mark)
    for edge in ("start", "end"):
        rejected.spans[edge] -= shift[rejected.span_owner]
    return Sides(chosen, rejected, prompt_length)


def _side(view: IndexView, length: Ints, has_span: Flags) -> IndexView:
    samples, span_owner = view.samples.copy(), view.span_owner[has_span]
    samples["length"], samples["spans"] = length, np.bincount(span_owner, minlength=len(samples))
    return dataclasses.replace(view, samples=samples, spans=view.spans[has_span], span_owner=span_owner)
