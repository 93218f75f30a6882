"""VisualGLM's inputs, made the plain way, and a tokenizer with the surface of ChatGLM-6B's."""

import numpy as np
from PIL import Image, ImageOps

MEAN, STD = np.array([0.48145466, 0.4578275, 0.40821073]), np.array([0.26862954, 0.26130258, 0.27577711])


class GlmLikeTokenizer:
    """One token for each character, so that IDs pass 65,535."""

    pad_token_id, gmask_token_id, bos_token_id, eos_token_id = 3, 130001, 130004, 130005

    def encode(self, text, add_special_tokens=True):
        ids = [5, *(ord(character) + 10 for character in text)]
        return self.build_inputs_with_special_tokens(ids) if add_special_tokens else ids

    def build_inputs_with_special_tokens(self, first, second=None):
        ids = [*first, self.gmask_token_id, self.bos_token_id]
        return ids if second is None else [*ids, *second, self.eos_token_id]


def reference_tokens(row, tokenizer, source=64, target=256):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    prompt = encode("<img>") + [tokenizer.pad_token_id] * 32 + encode("</img>问：" + row["prompt"] + "\n答：")
    ids = tokenizer.build_inputs_with_special_tokens(prompt[: source - 1], encode(row["label"])[: target - 2])
    context, padding = ids.index(tokenizer.bos_token_id), source + target - len(ids)
    return ids + [tokenizer.pad_token_id] * padding, [-100] * context + ids[context:] + [-100] * padding


def reference_pixels(picture):
    if not isinstance(picture, Image.Image):
        picture = ImageOps.exif_transpose(Image.open(picture))
    resized = np.asarray(picture.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
    return ((resized / 255 - MEAN) / STD).transpose(2, 0, 1)
