"""Real processors and tiny random models from the classes in transformers, with nothing downloaded."""

import functools
import random
import unittest

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.data import sentence

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|box_start|>"]
GLM_TOKENS = [
    "<|begin_of_image|>",
    "<|end_of_image|>",
    "<|image|>",
    "<|video|>",
    "<|begin_of_video|>",
    "<|end_of_video|>",
]
SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def template(opening, turn_start, image, turn_end, prompt):
    return (
        opening
        + "{% for m in messages %}"
        + turn_start
        + "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for c in m.content %}{{ '"
        + image
        + "' if c.type == 'image' else c.text }}{% endfor %}{% endif %}"
        "{{ '" + turn_end + "' }}{% endfor %}{% if add_generation_prompt %}{{ '" + prompt + "' }}{% endif %}"
    )


DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}"
)
CHATML = template(
    DEFAULT_SYSTEM,
    "{{ '<|im_start|>' + m.role + '\n' }}",
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|im_end|>\n",
    "<|im_start|>assistant\n",
)
# LLaVA-1.5's, which ends an answer with nothing, and the same with an end token.
ENDLESS_VICUNA = template("", "{{ m.role | upper + ': ' }}", "<image>\n", " ", "ASSISTANT:")
VICUNA = ENDLESS_VICUNA.replace("{{ ' ' }}", "{{ eos_token if m.role == 'assistant' else ' ' }}")
SMOL = template(
    "<|im_start|>", "{{ m.role | capitalize + ': ' }}", "<image>", "<end_of_utterance>\n", "Assistant:"
)


@functools.cache
def _trained():
    rng = random.Random(0)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([sentence(rng) + " user assistant\n\n" for _ in range(200)], trainer)
    return backend.to_str()


def tokenizer(extra=(), chat_template=CHATML, adds_bos=False, **options):
    """Its pad token is its end token, as with many real ones."""
    backend = Tokenizer.from_str(_trained())
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<s>", *extra])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )


def _require_transformers_5():
    if int(hf.__version__.split(".")[0]) < 5:
        raise unittest.SkipTest("the tiny models are made from the classes of transformers 5")


def processor(family, **images):
    """With the Pillow backend, which is the reference."""
    _require_transformers_5()
    if family.startswith("qwen"):
        kind = {
            "qwen2": hf.Qwen2VLProcessor,
            "qwen2.5": hf.Qwen2_5_VLProcessor,
            "qwen3": hf.Qwen3VLProcessor,
        }[family]
        settings = {"size": {"shortest_edge": 56 * 56, "longest_edge": 200 * 200}}
        if family == "qwen3":
            settings.update(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        video = hf.Qwen3VLVideoProcessor() if family == "qwen3" else hf.Qwen2VLVideoProcessor()
        return kind(
            hf.Qwen2VLImageProcessorPil(**{**settings, **images}),
            tokenizer(QWEN_TOKENS),
            video,
            chat_template=CHATML,
        )
    if family in _NEWER_PROCESSORS:
        return _NEWER_PROCESSORS[family](images)
    if family == "smolvlm":
        settings = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}, **images}
        return hf.Idefics3Processor(
            hf.Idefics3ImageProcessorPil(**settings), tokenizer(SMOL_TOKENS), 4, chat_template=SMOL
        )
    options = {
        "chat_template": VICUNA,
        "patch_size": 14,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    settings = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}, **images}
    text = tokenizer(["<image>"], adds_bos=True)
    if family == "llava":
        return hf.LlavaProcessor(hf.CLIPImageProcessorPil(**settings), text, **options)
    grids = [[56, 112], [112, 56], [112, 112]]
    if family == "onevision":  # on the slow path, because an image's tokens depend on the others in its row
        pictures = hf.LlavaOnevisionImageProcessorPil(
            size={"height": 56, "width": 56}, image_grid_pinpoints=grids
        )
        return hf.LlavaOnevisionProcessor(
            pictures, text, hf.LlavaOnevisionVideoProcessor(), 16, "full", VICUNA
        )
    return hf.LlavaNextProcessor(
        hf.LlavaNextImageProcessorPil(**{"image_grid_pinpoints": grids, **settings}), text, **options
    )


def _chatml_with(image):
    return CHATML.replace("<|vision_start|><|image_pad|><|vision_end|>", image)


def _named(**tokens):
    return tokenizer(extra_special_tokens={f"{name}_token": token for name, token in tokens.items()})


def _gemma3_processor(images):
    text = _named(boi="<start_of_image>", eoi="<end_of_image>", image="<image_soft_token>")
    pictures = hf.Gemma3ImageProcessorPil(**{"size": {"height": 56, "width": 56}, **images})
    return hf.Gemma3Processor(pictures, text, _chatml_with("<start_of_image>"), image_seq_length=4)


def _gemma4_processor(images):
    text = _named(
        boi="<|image>", eoi="<image|>", image="<|image|>", audio="<|audio|>", boa="<|audio>", eoa="<audio|>"
    )
    pictures = hf.Gemma4ImageProcessorPil(**{"patch_size": 4, "max_soft_tokens": 70, **images})
    parts = hf.Gemma4AudioFeatureExtractor(), pictures, text, hf.Gemma4VideoProcessor()
    return hf.Gemma4Processor(*parts, chat_template=_chatml_with("<|image|>"))


def _glm_processor(prefix, images):
    settings = {"size": {"shortest_edge": 2 * 56 * 56, "longest_edge": 2 * 200 * 200}, **images}
    return getattr(hf, f"{prefix}Processor")(
        getattr(hf, f"{prefix}ImageProcessorPil")(**settings),
        tokenizer(GLM_TOKENS),
        getattr(hf, f"{prefix}VideoProcessor")(),
        chat_template=_chatml_with("<|begin_of_image|><|image|><|end_of_image|>"),
    )


def _internvl_processor(images):
    text = _named(start_image="<img>", end_image="</img>", context_image="<IMG_CONTEXT>", video="<video>")
    pictures = hf.GotOcr2ImageProcessorPil(
        **{"size": {"height": 56, "width": 56}, "max_patches": 6, **images}
    )
    return hf.InternVLProcessor(
        pictures, text, hf.InternVLVideoProcessor(), 4, _chatml_with("<IMG_CONTEXT>\n")
    )


def _mistral3_processor(images):
    pictures = hf.PixtralImageProcessor(**{"size": {"longest_edge": 140}, "patch_size": 14, **images})
    text = tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    return hf.PixtralProcessor(pictures, text, 14, spatial_merge_size=2, chat_template=_chatml_with("[IMG]"))


_NEWER_PROCESSORS = {
    "gemma3": _gemma3_processor,
    "gemma4": _gemma4_processor,
    "glm4v": functools.partial(_glm_processor, "Glm4v"),
    "glm46v": functools.partial(_glm_processor, "Glm46V"),
    "internvl": _internvl_processor,
    "mistral3": _mistral3_processor,
}

TEXT = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # large, so that a wrong input shows in the logits
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def text_model(model_type="llama", **settings):
    _require_transformers_5()
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(model_type, **{**TEXT, **settings})
    ).eval()


def model(family, model_type=None, **text):
    """Of the family's usual type, or of another that has the same processor."""
    torch.manual_seed(0)
    token = processor(family).tokenizer.convert_tokens_to_ids
    if family.startswith("qwen"):
        return _qwen(family, token, text).eval()
    usual_type, settings = _settings_of(family, token)
    settings["text_config"] = {**TEXT, **settings["text_config"], **text}
    made = hf.AutoModelForImageTextToText.from_config(
        hf.AutoConfig.for_model(model_type or usual_type, **settings)
    )
    if family == "gemma3":  # it starts at zero, which would hide the pictures
        torch.nn.init.normal_(made.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return made.eval()


def _settings_of(family, token):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    square = {**vision, "image_size": 56, "patch_size": 14}
    llama = {"text_config": {"model_type": "llama"}, "image_token_id": token("<image>")}
    clip = {**llama, "vision_config": {**square, "model_type": "clip_vision_model"}}
    # A window that is shorter than most samples, and longer than some images.
    gemma = {"head_dim": 16, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
    if family == "smolvlm":
        return "idefics3", {
            **llama,
            "vision_config": {**vision, "image_size": 64, "patch_size": 16},
            "pad_token_id": 0,
        }
    if family == "llava":
        return "llava", clip
    if family == "gemma3":
        ids = {"image_token_index": token("<image_soft_token>"), "mm_tokens_per_image": 4}
        return "gemma3", {"text_config": gemma, "vision_config": square, **ids}
    if family == "gemma4":
        text = {**gemma, "pad_token_id": 0, "use_bidirectional_attention": "vision", "global_head_dim": 16}
        text.update(vocab_size_per_layer_input=400, hidden_size_per_layer_input=4)
        vision.update(patch_size=4, num_key_value_heads=2, head_dim=8, position_embedding_size=256)
        return "gemma4", {"text_config": text, "vision_config": vision, "image_token_id": token("<|image|>")}
    if family.startswith("glm"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        vision = {
            "depth": 2,
            "num_heads": 2,
            "hidden_size": 16,
            "intermediate_size": 16,
            "out_hidden_size": 32,
        }
        names = "image_start", "image_end", "image", "video", "video_start", "video_end"
        ids = {f"{name}_token_id": token(each) for name, each in zip(names, GLM_TOKENS, strict=True)}
        return family, {
            "text_config": {"rope_parameters": rope},
            "vision_config": {**vision, "initializer_range": 0.2},
            **ids,
        }
    if family == "internvl":
        ids = {"image_token_id": token("<IMG_CONTEXT>"), "image_seq_length": 4}
        return "internvl", {"text_config": {"model_type": "qwen2"}, "vision_config": square, **ids}
    if family == "mistral3":
        vision = {**square, "image_size": 140, "head_dim": 8, "model_type": "pixtral"}
        text = {"model_type": "mistral", "head_dim": 16}
        return "mistral3", {"text_config": text, "vision_config": vision, "image_token_index": token("[IMG]")}
    return "llava_next", {**clip, "image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}


def _qwen(family, token, given):
    width = given.get("hidden_size", TEXT["hidden_size"])
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "num_heads": 2, "initializer_range": 0.2}
    newer = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": width}
    config, kind, vision, text = {
        "qwen2": (
            hf.Qwen2VLConfig,
            hf.Qwen2VLForConditionalGeneration,
            {**vision, "embed_dim": 16, "hidden_size": width},
            {},
        ),
        "qwen2.5": (hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLForConditionalGeneration, {**vision, **newer}, {}),
        "qwen3": (
            hf.Qwen3VLConfig,
            hf.Qwen3VLForConditionalGeneration,
            {**vision, **newer, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            {"head_dim": 16},
        ),
    }[family]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, map(token, QWEN_TOKENS), strict=False))
    return kind(
        config(text_config={**TEXT, **text, **given, "rope_parameters": rope}, vision_config=vision, **ids)
    )
