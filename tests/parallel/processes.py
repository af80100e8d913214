"""Runs every case on two processes, then on four: `python -m tests.parallel.processes EMPTY_FOLDER`.

The processes are forked, so that PyTorch and its compiler are loaded only once.
"""

import gc
import importlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.parallel import dense_cases, expert_cases, four_bit_cases, gather_cases, moe_cases, refusal_cases

CASES = {
    name: case
    for module in (dense_cases, expert_cases, four_bit_cases, gather_cases, moe_cases, refusal_cases)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


def run_cases(process, processes, store_file):
    store = dist.FileStore(store_file, processes)
    dist.init_process_group(
        "gloo", store=store, rank=process, world_size=processes, timeout=timedelta(minutes=2)
    )
    for case in CASES.values():
        torch.manual_seed(0)
        case()
    dist.barrier()
    dist.destroy_process_group()
    print(f"{len(CASES)} cases passed on {processes} processes", flush=True)


if __name__ == "__main__":
    # With no gradient, since autograd refuses to run after a fork once it has run before.
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))
    # Tracing a backward pass loads this, even without Inductor.
    importlib.import_module("torch._inductor.lowering")
    gc.freeze()
    for processes in (2, 4):
        arguments = processes, f"{sys.argv[1]}/store-{processes}"
        torch.multiprocessing.start_processes(run_cases, arguments, processes, start_method="fork")
