"""Conversations, and the batch that transformers' own code makes of them."""

import random

import torch
from PIL import Image, ImageOps

from tests.support.data import save_picture, sentence

RECIPES = ["qwen2", "qwen2.5", "qwen3", "smolvlm", "llava", "gemma3", "gemma4", "glm4v", "internvl"]
SIZES = [(60 + 7 * n, 130 - 3 * n) for n in range(30)]
ODD_SIZES = [(1, 1), (1, 150), (198, 24), (9, 1024), (56, 56), (64, 64), (700, 900)]


def conversations(folder, count, seed, sizes=ODD_SIZES):
    rng, rows, sizes = random.Random(seed), [], list(sizes)
    for number in range(count):
        messages = [{"role": "system", "content": [{"type": "text", "text": sentence(rng)}]}] * (
            number % 4 == 1
        )
        images = []
        for _ in range(rng.randint(1, 3)):
            content = [{"type": "text", "text": sentence(rng)}]
            for _ in range(rng.choice([0, 1, 1, 2]) * (number % 5 != 4)):
                size = sizes.pop() if sizes else (rng.randint(20, 400), rng.randint(20, 400))
                path = folder / f"{number}-{len(images)}.jpg"
                images.append(
                    save_picture(path, *size, rng.getrandbits(30), orientation=rng.randint(1, 8), quality=90)
                )
                content.insert(rng.randint(0, len(content)), {"type": "image"})
            answer = [{"type": "text", "text": sentence(rng)}]
            messages += [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": images})
    return rows


def preference_pairs(folder, count, seed, sizes):
    """In TRL's layout."""
    rng, pairs = random.Random(seed), []
    for row in conversations(folder, count, seed, sizes):
        *prompt, chosen = row["messages"]
        rejected = {"role": "assistant", "content": [{"type": "text", "text": "so " + sentence(rng, 20)}]}
        pairs.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected], "images": row["images"]})
    return pairs


def upright_pictures(rows, folder):
    return [[ImageOps.exif_transpose(Image.open(folder / name)) for name in row["images"]] for row in rows]


def stock_batch(processor, rows, folder, multiple=8):
    pictures = upright_pictures(rows, folder)
    return processor(
        text=[processor.apply_chat_template(row["messages"]) for row in rows],
        images=pictures if any(pictures) else None,
        padding=True,
        padding_side="right",
        pad_to_multiple_of=multiple,
        return_tensors="pt",
    )


def stock_prompts(processor, rows, folder):
    pictures = upright_pictures(rows, folder)
    texts = [processor.apply_chat_template(row["messages"][:-1], add_generation_prompt=True) for row in rows]
    images = pictures if any(pictures) else None
    return processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")


def assert_same_batch(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        if value.is_floating_point():
            assert (ours[key] - value).abs().mean() < 0.01, key
        else:
            assert torch.equal(ours[key], value), key


def supervised_text(tokenizer, labels):
    return tokenizer.decode([token for token in labels.tolist() if token != -100])


def expected_text(row, opening, closing):
    return "".join(
        opening + m["content"][0]["text"] + closing for m in row["messages"] if m["role"] == "assistant"
    )
