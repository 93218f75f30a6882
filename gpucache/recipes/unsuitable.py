"""Vision-language models that a chat in one sequence would show their own answers."""

from collections.abc import Mapping
from typing import Any

from gpucache.errors import ModelError

_PREFIX = "it attends both ways within all that is not marked as its answer"
_ENCODER = "its decoder attends to all that its encoder is given"
_BY_PROCESSOR = {
    **dict.fromkeys(("PaliGemmaProcessor", "PI0Processor", "PI05Processor"), _PREFIX),
    **dict.fromkeys(("Florence2Processor", "Pix2StructProcessor", "UdopProcessor"), _ENCODER),
}
# These share their processors with models that are fine.
_BY_MODEL_TYPE = {"diffusion_gemma": "it attends both ways within its answer", "t5gemma2": _ENCODER}


def require_causal(processor_classes: set[str], config: Mapping[str, Any]) -> None:
    reasons = {name: _BY_PROCESSOR.get(name) for name in processor_classes}
    model_type = config.get("model_type") or ""
    reasons[model_type] = _ENCODER if config.get("is_encoder_decoder") else _BY_MODEL_TYPE.get(model_type)
    for name, reason in reasons.items():
        if reason:
            raise ModelError(
                f"A model of {name} would see its own answer in a chat, because {reason}. Write a recipe "
                "for it, or use its own data pipeline."
            )
