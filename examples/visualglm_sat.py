"""VisualGLM's data path on SwissArmyTransformer, through its real `make_loaders`. It needs no GPU.

python examples/visualglm_sat.py CACHE

In `finetune_visualglm.py`, the same three members go to `training_main` and into `get_batch`.
"""

import argparse
import sys

import torch.distributed as dist
from sat import mpu
from sat.data_utils.configure_data import make_loaders

from gpucache.integrations.sat import CachedData

ARGUMENTS = {
    "batch_size": 4, "eval_batch_size": 4, "max_source_length": 64, "max_target_length": 32, "num_workers": 1,
    "prefetch_factor": 2, "split": "1", "strict_eval": True, "epochs": 1, "seed": 0, "test_data": None,
    "train_data_weights": None, "iterable_dataset": False, "iterable_dataset_eval": False,
    "batch_from_same_dataset": False,
}  # fmt: skip


def batches(train, valid):
    """Decoded batches from SAT's training and validation loaders."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mpu.initialize_model_parallel(1)
    cached, args = CachedData(), argparse.Namespace(train_data=[train], valid_data=[valid], **ARGUMENTS)
    loaders = make_loaders(args, cached.create_dataset_function, cached.collate_fn)[:2]
    decoded = [[cached.decode(data) for data in loader] for loader in loaders]
    dist.destroy_process_group()
    return decoded


if __name__ == "__main__":
    first = batches(sys.argv[1], sys.argv[1])[0][0]
    print({key: getattr(value, "shape", value) for key, value in first.items()})
