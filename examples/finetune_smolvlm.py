"""A LoRA fine-tune of SmolVLM-256M-Instruct from a cache: minutes on a CPU, and unchanged on a GPU.

python examples/finetune_smolvlm.py [DATA]

Without DATA it learns to name generated shapes in a fixed style.
"""

import argparse
import io
import random
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from gpucache import CachedDataset, GpuCachedLoader, build_cache
from gpucache.integrations.transformers import CachedTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def shapes(count):
    rng = random.Random(0)
    for _ in range(count):
        colour, shape = rng.choice(["red", "green", "blue", "yellow"]), rng.choice(["ellipse", "rectangle"])
        picture, content = Image.new("RGB", (400, 300), "white"), io.BytesIO()
        box = rng.randint(20, 120), rng.randint(20, 90), rng.randint(260, 380), rng.randint(200, 280)
        getattr(ImageDraw.Draw(picture), shape)(box, fill=colour)
        picture.save(content, "JPEG")
        yield {
            "image": content.getvalue(),
            "prompt": "Label it.",
            "response": f"shape={shape}; colour={colour}",
        }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--out", help="where the cache and the adapter are kept; by default they are not")
options = parser.parse_args()
scratch = tempfile.TemporaryDirectory()
out = options.out or scratch.name

# One tile for each picture, where the default is up to 17, keeps a CPU's step to seconds.
cache = build_cache(
    options.data or shapes(40),
    out=f"{out}/cache",
    model=MODEL,
    processor_options={"do_image_splitting": False},
    fingerprint=None if options.data else "shapes",
)
model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
processor = AutoProcessor.from_pretrained(MODEL)
trainer = CachedTrainer(
    model=get_peft_model(
        model, LoraConfig(r=8, lora_alpha=32, target_modules=r".*text_model.*\.(q|k|v|o)_proj")
    ),
    args=TrainingArguments(
        out,
        max_steps=options.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        logging_steps=4,
        report_to=[],
    ),
    train_dataset=CachedDataset(cache, split="train", val_fraction=0.1),
    eval_dataset=CachedDataset(cache, split="val", val_fraction=0.1, limit=64),
    processing_class=processor,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss: {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")

held_out = CachedDataset(cache, split="val", val_fraction=0.1, limit=64, prompts_only=True)
for batch in GpuCachedLoader(held_out, batch_size=4, shuffle=False, device=model.device):
    answers = trainer.model.generate(**batch, max_new_tokens=16)[:, batch["input_ids"].shape[1] :]
    for sample_id, answer in zip(batch.sample_ids, processor.batch_decode(answers, True), strict=False):
        right = answer.strip() == held_out.row(sample_id).get("response")
        print(f"sample {sample_id}: {'right' if right else 'wrong'}: {answer.strip()!r}")
