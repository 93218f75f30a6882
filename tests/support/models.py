"""Real processors and tiny random models from the classes in transformers, with nothing downloaded."""

import functools
import random
import unittest

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.data import sentence

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|box_start|>"]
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


def tokenizer(extra=(), chat_template=CHATML, adds_bos=False):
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
    return hf.LlavaNextProcessor(
        hf.LlavaNextImageProcessorPil(**settings, image_grid_pinpoints=grids), text, **options
    )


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


def model(family):
    torch.manual_seed(0)
    token = processor(family).tokenizer.convert_tokens_to_ids
    if family.startswith("qwen"):
        return _qwen(family, token).eval()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shared = {"text_config": {**TEXT, "model_type": "llama"}, "image_token_id": token("<image>")}
    if family == "smolvlm":
        config = hf.Idefics3Config(
            vision_config={**vision, "image_size": 64, "patch_size": 16}, pad_token_id=0, **shared
        )
        return hf.Idefics3ForConditionalGeneration(config).eval()
    vision.update(model_type="clip_vision_model", image_size=56, patch_size=14)
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, **shared)).eval()


def _qwen(family, token):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "num_heads": 2, "initializer_range": 0.2}
    newer = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    config, kind, vision, text = {
        "qwen2": (
            hf.Qwen2VLConfig,
            hf.Qwen2VLForConditionalGeneration,
            {**vision, "embed_dim": 16, "hidden_size": 32},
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
    return kind(config(text_config={**TEXT, **text, "rope_parameters": rope}, vision_config=vision, **ids))
