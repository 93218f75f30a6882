"""Python imports this at the start of every program that a test runs. It makes ranks pause before they end.

After a collective, one of gloo's threads frees the tensors, and needs the GIL for that. If it is late, torch
aborts in Python's shutdown (github.com/pytorch/pytorch/issues/190489), and torch 2.7 deadlocks in
`destroy_process_group`.
"""

import atexit
import os
import time


def let_gloo_finish():
    time.sleep(1)


if "TORCHELASTIC_RUN_ID" in os.environ:
    import torch.distributed as dist

    destroy_at_once = dist.destroy_process_group

    def destroy_after_a_pause(group=None):
        let_gloo_finish()
        destroy_at_once(group)

    dist.destroy_process_group = destroy_after_a_pause
    atexit.register(let_gloo_finish)
