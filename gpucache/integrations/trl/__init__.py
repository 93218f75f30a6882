"""TRL's trainers, fed by `GpuCachedLoader`."""

from gpucache.integrations.trl.dpo import CachedDPOTrainer
from gpucache.integrations.trl.sft import CachedSFTTrainer

__all__ = ["CachedDPOTrainer", "CachedSFTTrainer"]
