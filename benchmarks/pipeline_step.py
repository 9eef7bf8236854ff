"""A training step of GPT-2 on two stages, built in and from PyTorch's tracer: python benchmarks/pipeline_step.py [tiny]

Both run GPipe on the same weights and cut. The head is untied, since the tracer cannot split a tied one.
"""

import copy
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline
from transformers import GPT2Config, GPT2LMHeadModel

from shardparity import compat, pipelined_class

SIZES = {"small": {}, "tiny": {"n_embd": 48, "n_head": 4, "n_layer": 4, "vocab_size": 211}}
MICROBATCHES, ROWS, TOKENS, STEPS = 4, 1, 64, 5
RATE = 1e-3
Step = Callable[[], float]


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, use_cache=False).logits


def traced(model: GPT2LMHeadModel, ids: torch.Tensor) -> Step:
    cut = {f"model.transformer.h.{model.config.n_layer // 2}": SplitPoint.BEGINNING}
    stage = pipeline(Logits(model), (ids[:ROWS],), split_spec=cut).build_stage(dist.get_rank(), torch.device("cpu"))
    schedule = ScheduleGPipe(
        stage, MICROBATCHES, lambda logits, labels: model.loss_function(logits, labels, len(model.lm_head.weight))
    )
    optimizer = torch.optim.AdamW(stage.submod.parameters(), RATE, betas=(0.9, 0.95), eps=1e-4, weight_decay=0.1)

    def step() -> float:
        losses: list[torch.Tensor] = []
        schedule.step(*[ids] * stage.is_first, target=ids, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses) / MICROBATCHES

    return step


def built_in(model: GPT2LMHeadModel, ids: torch.Tensor) -> Step:
    plan = {"pp": 2, "microbatches": MICROBATCHES, "schedule": "gpipe"}
    twin = pipelined_class(GPT2LMHeadModel).from_transformers(model, plan).parallelize()
    trainer = twin.trainer({"learning_rate": RATE, "lr_schedule": "constant", "warmup_steps": 0, "clip": 0})
    microbatches = [{"input_ids": rows, "labels": rows, "use_cache": False} for rows in ids.split(ROWS)]
    return lambda: trainer.step(microbatches).losses.mean


def measure(rank: int, folder: str, size: str) -> None:
    compat.quieten()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    steady = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = GPT2LMHeadModel(GPT2Config(tie_word_embeddings=False, **steady, **SIZES[size])).train()
    ids = torch.randint(model.config.vocab_size, (MICROBATCHES * ROWS, TOKENS))
    steps = {"built in": built_in(model, ids), "traced": traced(copy.deepcopy(model), ids)}
    seconds, losses = {name: [] for name in steps}, {}
    for _ in range(1 + STEPS):
        for name, step in steps.items():
            dist.barrier()
            began = time.monotonic()
            losses[name] = step()
            dist.barrier()
            seconds[name].append(time.monotonic() - began)
    ours, theirs = (statistics.median(each[1:]) for each in seconds.values())
    if rank:
        assert math.isclose(*losses.values(), rel_tol=1e-4), losses
        print(f"built in {ours:.3f} s, traced {theirs:.3f} s, ratio: {ours / theirs:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (folder, sys.argv[1] if sys.argv[1:] else "small"), nprocs=2)
