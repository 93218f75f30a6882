"""T5 under accelerate: train, save the loader with the rest, and gather generated text from every rank.

torchrun --nproc-per-node 2 examples/t5_accelerate.py OUT
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from gpucache import GpuCachedLoader, build_cache
from gpucache.integrations.accelerate import gather_for_metrics

NAME, out = "google-t5/t5-small", Path(sys.argv[1])
PAIRS = {
    "Thank you.": "Danke.",
    "The house is small.": "Das Haus ist klein.",
    "I read a good book in the garden every evening.": "Ich lese jeden Abend ein gutes Buch im Garten.",
    "The water is cold.": "Das Wasser ist kalt.",
    "We are going to Berlin tomorrow.": "Wir fahren morgen nach Berlin.",
}

accelerator = Accelerator(cpu=not torch.cuda.is_available())
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
rows = [
    {"prompt": f"translate English to German: {english}", "response": german}
    for english, german in PAIRS.items()
]
cache = build_cache(rows, out=out / "cache", model=tokenizer, fingerprint="five pairs", quiet=True)

loader = GpuCachedLoader(cache, batch_size=2, device=accelerator.device)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5), loader)
accelerator.register_for_checkpointing(loader)
for batch in loader:
    accelerator.backward(model(**batch).loss * batch.loss_weight)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state(out / "checkpoint")

for batch in GpuCachedLoader(cache, batch_size=2, shuffle=False, device=accelerator.device):
    generated = accelerator.unwrap_model(model).generate(
        batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=24
    )
    # No loader can know how long generated text will be, so this padding is still needed.
    generated = accelerator.pad_across_processes(generated, dim=1, pad_index=tokenizer.pad_token_id)
    for text in tokenizer.batch_decode(
        gather_for_metrics(accelerator, batch, generated), skip_special_tokens=True
    ):
        accelerator.print("generated:", text)
accelerator.end_training()
