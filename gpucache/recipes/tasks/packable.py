"""Which models keep packed samples apart. It is a property of the model, never of its processor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucache._versions import require_transformers
from gpucache.errors import OptionError
from gpucache.recipes.visions.protocol import Vision


class ImageBlocks(NamedTuple):
    """Of a model in which the tokens of one image see each other, also those ahead."""

    key: str  # of the batch, which marks them
    in_full_layers: bool  # and not only in those with a sliding window


# A test shows for each of these that its packed logits equal its separate ones. Recurrent, linear-attention,
# convolutional and ALiBi models mix the samples.
TEXT_MODELS = frozenset({
    "gemma", "gemma2", "gemma3_text", "granite", "llama", "ministral3", "mistral", "olmo2", "phi3", "qwen2",
    "qwen3", "qwen3_moe", "smollm3",
})  # fmt: skip
_AROUND_ANY_TEXT_MODEL = frozenset({"idefics3", "internvl", "llava", "llava_next", "mistral3", "smolvlm"})
WITH_M_ROPE = frozenset({"glm46v", "glm4v", "qwen2_5_vl", "qwen2_vl", "qwen3_vl"})
WITH_IMAGE_BLOCKS = {
    "gemma3": ImageBlocks("token_type_ids", in_full_layers=True),
    "gemma4": ImageBlocks("mm_token_type_ids", in_full_layers=False),
}
PACKABLE = TEXT_MODELS | _AROUND_ANY_TEXT_MODEL | WITH_M_ROPE | WITH_IMAGE_BLOCKS.keys()

_GEMMA_WINDOWS = {"gemma3": 4096, "gemma4": 512}  # where a configuration leaves it out
_TO_MAKE_IT_KNOWN = "Build the cache with the model's name or folder, or train with CachedTrainer"
UNKNOWN_MODEL = (
    "pack=True: the model's type is not known, and some, such as BLOOM and Qwen3.5, would mix the packed "
    f"samples. {_TO_MAKE_IT_KNOWN}, to have that checked."
)


def deciding_type(config: Mapping[str, Any]) -> str | None:
    """The model's type, or that of its language model if that one stands in the way."""
    model_type: str | None = config.get("model_type")
    inner: str | None = (config.get("text_config") or {}).get("model_type")
    is_in_the_way = model_type in _AROUND_ANY_TEXT_MODEL and inner is not None and inner not in TEXT_MODELS
    return inner if is_in_the_way else model_type


def image_window(config: Mapping[str, Any]) -> int | None:
    """The sliding window, if the model has image blocks."""
    model_type, of_text = config.get("model_type"), config.get("text_config") or {}
    has_blocks = model_type == "gemma3" or of_text.get("use_bidirectional_attention") == "vision"
    if model_type not in WITH_IMAGE_BLOCKS or not has_blocks:
        return None
    window: int = of_text.get("sliding_window") or _GEMMA_WINDOWS[model_type]
    return window


def require_packable(model_type: str | None, vision: Vision) -> None:
    if model_type is None and vision.image_tokens_may_see_ahead:
        raise OptionError(f"pack=True needs this model's configuration, for its masks. {_TO_MAKE_IT_KNOWN}.")
    lacks_positions = model_type in WITH_M_ROPE and not vision.knows_positions
    if model_type is not None and (model_type not in PACKABLE or lacks_positions):
        raise OptionError(
            f"pack=True is refused for {model_type} models, which are not known to keep packed samples "
            "apart. Use group_by_length=True."
        )
    require_transformers("pack=True", OptionError)
