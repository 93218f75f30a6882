"""A tiny model and a dataset in LLaMA-Factory's layout, with a config that trains one on the other."""

import json
import random

import yaml

from tests.support import models
from tests.support.data import save_picture, sentence, write_jsonl

TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
DATASETS = {
    "chat": {
        "file_name": "chat.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
        "tags": TAGS,
    },
    "pairs": {
        "file_name": "pairs.jsonl",
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "messages", "images": "images", "chosen": "chosen", "rejected": "rejected"},
        "tags": TAGS,
    },
    "questions": {"file_name": "questions.jsonl", "columns": {"prompt": "instruction", "images": "images"}},
    "documents": {"file_name": "documents.jsonl", "columns": {"prompt": "text"}},
}


def write_run(folder, family, dataset, rows, **settings):
    """Returns the config's path."""
    parts = (
        (models.text_model(), models.tokenizer())
        if family == "text"
        else (models.model(family), models.processor(family))
    )
    for part in parts:
        part.save_pretrained(folder / "model")
    write_jsonl(folder / f"{dataset}.jsonl", rows)
    (folder / "dataset_info.json").write_text(json.dumps(DATASETS))
    config = {
        "model_name_or_path": str(folder / "model"),
        "template": {"text": "qwen", "qwen2": "qwen2_vl", "qwen3": "qwen3_vl_nothink", "llava": "llava"}[
            family
        ],
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "dataset": dataset,
        "dataset_dir": str(folder),
        "cache_dir": str(folder / "arrow"),
        "overwrite_cache": True,
        "output_dir": str(folder / "out"),
        "overwrite_output_dir": True,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "disable_shuffling": True,
        "use_cpu": True,
        "report_to": "none",
        **settings,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def chats(folder, count, sizes):
    rng, rows = random.Random(0), []
    for number in range(count):
        images = [
            save_picture(folder / f"{number}-{n}.jpg", *rng.choice(sizes), number + n)
            for n in range(number % 3 + number % 2)
        ]
        texts = [
            "<image>" * len(images) + sentence(rng),
            *(sentence(rng) for _ in range(1 + 2 * (number % 2))),
        ]
        rows.append(
            {
                "messages": [
                    {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
                ],
                "images": images,
            }
        )
    return rows


def pairs(folder, count):
    rows = chats(folder, count, [(56, 84), (112, 56)])
    for number, row in enumerate(rows):
        row["chosen"] = row["messages"].pop()
        row["rejected"] = {"role": "assistant", "content": "so " + sentence(random.Random(number), 30)}
    return rows
