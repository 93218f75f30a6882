"""Plain torch on several ranks, with the exact mean loss and a checkpoint that resumes in mid-epoch.

torchrun --nproc-per-node 2 examples/train_torchrun.py DATA MODEL OUT
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText

from gpucache import GpuCachedLoader, build_cache

data, name, out = sys.argv[1:]
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

cache = build_cache(data, out=Path(out, "cache"), model=name)  # one rank builds, and the others wait
loader = GpuCachedLoader(cache, batch_size=2, group_by_length=True)
if loader.device.type == "cuda":
    torch.cuda.set_device(loader.device)
model = torch.nn.parallel.DistributedDataParallel(
    AutoModelForImageTextToText.from_pretrained(name).to(loader.device).train()
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

checkpoint, parts = Path(out, "checkpoint.pt"), {"model": model, "optimizer": optimizer, "loader": loader}
if checkpoint.exists():
    for key, state in torch.load(checkpoint, map_location="cpu").items():
        parts[key].load_state_dict(state)

for epoch in range(loader.epoch, 2):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        loss = model(**batch).loss * batch.loss_weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 100 == 0 or step == len(loader)):
            torch.save({key: part.state_dict() for key, part in parts.items()}, checkpoint)
            print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
