"""A LoRA fine-tune of SmolVLM-256M-Instruct from a cache: minutes on a CPU, and unchanged on a GPU.

python examples/finetune_smolvlm.py [DATA]

Without DATA it learns to name generated shapes in a fixed style. Held-out answers are scored against the
rows' column `answer`.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from make_shapes import write_shapes
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from gpucache import CachedDataset, GpuCachedLoader, build_cache
from gpucache.integrations.transformers import CachedTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?")
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--out", help="where the cache and the adapter are kept; by default they are not")
options = parser.parse_args()
scratch = tempfile.TemporaryDirectory()
out = options.out or scratch.name

# One tile for each picture, where the default is up to 17, keeps a CPU's step to seconds.
cache = build_cache(
    options.data or write_shapes(Path(out, "shapes/train.jsonl"), 40, seed=0),
    out=f"{out}/cache",
    model=MODEL,
    processor_options={"do_image_splitting": False},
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
        lr_scheduler_type="constant",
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
        right = answer.strip() == held_out.row(sample_id).get("answer")
        print(f"sample {sample_id}: {'right' if right else 'wrong'}: {answer.strip()!r}")
