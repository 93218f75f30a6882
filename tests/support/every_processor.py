"""A processor for each image-text-to-text type in transformers: with a stand-in tokenizer."""

import inspect
import re
import sys

import transformers as hf
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)

from tests.support import models

MODEL_TYPES = list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
# Types that the auto classes do not list, and the type whose classes their checkpoints name.
_RELATIVES = {
    "cosmos3_omni": "qwen3_vl",
    "diffusion_gemma": "gemma4",
    "fast_vlm": "llava",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "mistral4": "mistral3",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "qwen3_vl_moe": "qwen3_vl",
}
# Arguments that have no default, as checkpoints give them.
_ARGUMENTS = {
    "patch_size": 14,
    "vision_feature_select_strategy": "full",
    "num_image_tokens": 729,
    "num_query_tokens": 32,
    "downsample_rate": "1/2",
}
_TAG = re.compile(r"""["'](<[^<>"'{} ]{2,40}>|\[[A-Z_]{3,20}\])["']""")
_USUAL_NAMES = ("image_token", "video_token", "audio_token", "boa_token", "eoa_token")
_OWN_NAMES = ("bos_token", "eos_token", "pad_token", "add_bos_token", "add_eos_token")


def make_processor(model_type):
    """Raises whatever the classes raise, if they cannot be made offline."""
    kind = getattr(hf, _listed(processing_auto.PROCESSOR_MAPPING_NAMES, model_type))
    parameters = inspect.signature(kind.__init__).parameters
    arguments = {
        name: value
        for name, value in _ARGUMENTS.items()
        if name in parameters and parameters[name].default is None
    }
    for name, table in [
        ("image_processor", image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES),
        ("video_processor", video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES),
        ("feature_extractor", feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES),
    ]:
        if name in parameters:
            arguments[name] = _component(kind, name, table, model_type)
    for name in parameters:
        if name.endswith("tokenizer"):
            arguments[name] = _tokenizer_for(kind)
    if kind is hf.PaliGemmaProcessor:
        arguments["image_processor"].image_seq_length = 256
    processor = kind(**arguments)
    # Some spell their tokens in ways of their own, and must be made again to find them.
    own_tokens = [value for name, value in vars(processor).items() if name.endswith("_token") and value]
    processor.tokenizer.add_tokens(
        [token for token in own_tokens if isinstance(token, str)], special_tokens=True
    )
    processor = kind(**arguments)
    processor.chat_template = models.template(
        "",
        "{{ '<|im_start|>' + m.role + '\n' }}",
        _placeholder(processor),
        "<|im_end|>\n",
        "<|im_start|>assistant\n",
    )
    return processor


def _placeholder(processor):
    if isinstance(processor, hf.HunYuanVLProcessor):
        return processor.image_start_token + processor.image_token + processor.image_end_token
    names = "image_placeholder_token", "image_token"
    return str(next(filter(None, (getattr(processor, name, None) for name in names)), "<image>"))


def _listed(table, model_type):
    entry = table.get(model_type) or table[_RELATIVES[model_type]]
    return entry if isinstance(entry, str) else entry.get("torchvision") or entry["pil"]


def _component(kind, name, table, model_type):
    try:
        return getattr(hf, _listed(table, model_type))()
    except KeyError:
        suffix = name.title().replace("_", "")
        stem = kind.__name__.removesuffix("Processor")
        fallback = {
            "video_processor": hf.Qwen2VLVideoProcessor,
            "feature_extractor": hf.WhisperFeatureExtractor,
        }
        return (
            getattr(hf, stem + suffix, None) or getattr(hf, stem + "Audio" + suffix, None) or fallback[name]
        )()


def _tokenizer_for(kind):
    """It has every tag that the processor's module spells, and every token that it asks for by name."""
    source = inspect.getsource(sys.modules[kind.__module__])
    names = {*re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source), *_USUAL_NAMES} - set(_OWN_NAMES)
    named = {name: f"<{name}>" for name in sorted(names)}
    if kind is hf.CohereCompassProcessor:
        named["image_token"] = "<|IMAGE_PAD|>"
    elif re.search(
        r"""hasattr\(tokenizer, "image_token"\)|getattr\(tokenizer, "image_token", ["']""", source
    ):
        del named["image_token"]  # it has a default
    return models.tokenizer(sorted(set(_TAG.findall(source))), extra_special_tokens=named)
