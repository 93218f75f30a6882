"""Whether the self-check's verdict on pictures, which takes most of its time, holds from an earlier build."""

import gpucache
from gpucache._versions import transformers_release
from gpucache.builder.job import Job
from gpucache.store.settings import Provenance, digest


def conditions_of(job: Job, provenance: Provenance) -> str | None:
    """A digest of all that the verdict depends on. None if no pixels are compared."""
    image_processor = getattr(job.recipe.encoder.processor, "image_processor", None)
    describe = getattr(image_processor, "to_json_string", None)
    if job.recipe.training.vision.pixels is None or describe is None:
        return None
    return digest([provenance.work_digest(), gpucache.__version__, transformers_release(), describe()])
