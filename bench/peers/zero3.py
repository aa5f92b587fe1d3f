"""DeepSpeed's side of a training comparison: `zero3 SIDE_AS_JSON`. It prints its result as JSON."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers

from bench.side import Result, Side
from tierd.drive.disks import pick_drive
from tierd.sizes import MIB
from tierd_client.demo import workloads
from tierd_client.devices import cpu, pages

LARGEST = 8192 * 2048
"""Elements of the largest weight, which a buffer for parameters must hold."""


def settings(side: Side, folder: str) -> dict[str, Any]:
    """The least memory that was found; or, with `side.peer` "optimizer", the least time."""
    on_drive = {"device": "nvme", "nvme_path": folder, "pin_memory": False}
    zero = {"stage": 3, "offload_optimizer": on_drive | {"buffer_count": 4}}
    if side.peer == "optimizer":
        zero |= {"sub_group_size": 20_000_000, "reduce_bucket_size": LARGEST}
        zero |= {"stage3_prefetch_bucket_size": LARGEST}
    else:
        zero["offload_param"] = on_drive | {"buffer_count": 8, "buffer_size": LARGEST, "max_in_cpu": 0}
        zero |= {"sub_group_size": 1, "reduce_bucket_size": 1_000_000, "stage3_prefetch_bucket_size": 0}
        zero |= {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}
    return {
        "train_micro_batch_size_per_gpu": side.batch[0],
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "aio": {"block_size": 4 * MIB, "queue_depth": 8, "intra_op_parallelism": 2, "overlap_events": True},
    }


def run(side: Side, folder: str) -> Result:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=0, world_size=1)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    cpu.CpuDevice().set_frugal(True)
    config = settings(side, folder)
    assert transformers.LlamaForCausalLM  # It cannot be imported under `zero.Init`.
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = workloads.build(side.workload)
    if side.checkpointing:
        model.gradient_checkpointing_enable()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    Path("/proc/self/clear_refs").write_text(
        "5"
    )  # Its peak counts from here, though tierd's has building in it.

    def step(number: int) -> None:
        tokens = workloads.tokens_for(model, number, side.batch)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()

    return {
        "steps": [{"seconds": seconds} for seconds in workloads.timed_steps(step, side.steps)],
        "parameters": sum(parameter.ds_numel for parameter in model.parameters()),
        "weights": None,
        "peak_bytes": pages.resident_peak_bytes(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench-", dir=pick_drive()) as name:
        print(json.dumps(run(Side(**json.loads(sys.argv[1])), name)))
