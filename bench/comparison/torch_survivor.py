"""As bench/timer/survivor.c, for a job that torchrun restarts: torch_survivor.py LOG VICTIM"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def note(event: str) -> None:
    with open(sys.argv[1], "a") as log:
        print(event, time.monotonic(), file=log)


restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(restarts, store)  # It still has the first group's addresses.
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
dist.all_reduce(torch.ones(1))
if restarts != "0":
    note("summed")
elif rank == int(sys.argv[2]):
    note("killed")
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
