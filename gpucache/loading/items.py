"""A sample as a `CachedDataset` hands it out, and as a `Collator` takes it back: a plain dict."""

from typing import Any

import numpy as np

from gpucache.loading.samples.protocol import Sample
from gpucache.recipes.tokens import Segment

Item = dict[str, Any]


def as_item(sample: Sample, *, has_labels: bool) -> Item:
    segment = sample.segment
    item = {
        "sample_id": sample.sample_id,
        "input_ids": segment.ids,
        "labels": segment.labels,
        "images": sample.images,
    }
    if not has_labels:
        del item["labels"]
    if sample.prompt is not None:
        item["prompt"] = sample.prompt
    return item


def as_sample(item: Item) -> Sample:
    geometries = [image.geometry for image in item["images"]]
    segment = Segment(item["input_ids"], item.get("labels", np.zeros(0, np.int64)), geometries)
    return Sample(item["sample_id"], segment, item["images"], item.get("prompt"))
