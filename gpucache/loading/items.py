"""A sample as a `CachedDataset` hands it out, and as a `Collator` takes it back: a plain dict."""

from typing import Any

import numpy as np

from gpucache.loading.samples.protocol import Sample
from gpucache.recipes.tokens import Segment

Item = dict[str, Any]
_OF_A_PAIR = "chosen_", "rejected_"


def as_item(sample: Sample, *, has_labels: bool) -> Item:
    item: Item = {"sample_id": sample.sample_id}
    for prefix, segment in zip(_OF_A_PAIR if sample.rejected else ("",), sample.sides, strict=True):
        item[f"{prefix}input_ids"] = segment.ids
        if has_labels:
            item[f"{prefix}labels"] = segment.labels
    item["images"] = sample.images
    if sample.prompt is not None:
        item["prompt"] = sample.prompt
    return item


def as_sample(item: Item) -> Sample:
    geometries = [image.geometry for image in item["images"]]
    segment, *rejected = (
        Segment(item[f"{prefix}input_ids"], item.get(f"{prefix}labels", np.zeros(0, np.int64)), geometries)
        for prefix in (("",) if "input_ids" in item else _OF_A_PAIR)
    )
    return Sample(item["sample_id"], segment, item["images"], item.get("prompt"), *rejected)
