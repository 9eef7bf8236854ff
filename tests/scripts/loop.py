"""A training loop in plain torch: `loop.py STACK [WORD...]`. Each word is a variation or a fault."""

import contextlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STACK, *WORDS = sys.argv[1:]
SEED = int(os.environ.get("SEED", 0))
DEVICE = os.environ.get("DEVICE", "cpu")
VOCABULARY, WIDTH, HEAD, LENGTH, ACCUMULATION = 67, 48, 12, 13, 2
# An element of the head that the audit's evenly spread sample lacks.
UNSAMPLED = 2


def has(word):
    return word in WORDS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = 0.1 if has("dropout") else 0.0
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(self.rate)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 80), nn.Linear(80, WIDTH)

    def forward(self, x):
        q, k, v = (each(self.norm(x)).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate, is_causal=True)
        x = x + self.drop(self.o(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(self.drop(F.gelu(self.up(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.unused = nn.Linear(WIDTH, 3) if has("zeros-for-unused") else None
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, ids, labels=None):
        x = self.embed(ids)
        for block in self.blocks:
            keeps = not has("new-masks")
            x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=keeps) if has("recompute") else block(x)
        logits = self.head(x)
        return logits if labels is None else {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def split(model):
    if STACK == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if STACK == "fsdp":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(torch.bfloat16 if has("mixed") else None)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=MESH, mp_policy=policy)
        if has("shards-seeded-alike"):
            for weight in model.parameters():
                nn.init.normal_(weight.to_local().detach(), std=0.1, generator=torch.Generator().manual_seed(0))
    if STACK == "tp":
        from torch.distributed.tensor import Partial, Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")} | {"o": RowwiseParallel()}
        plan["down"] = RowwiseParallel(output_layouts=Partial() if has("unreduced-output") else Replicate())
        for block in model.blocks:
            parallelize_module(block, MESH, plan)
        if has("split-embedding"):
            parallelize_module(model.embed, MESH, RowwiseParallel(input_layouts=Replicate()))
    return model


def batches():
    generator = torch.Generator().manual_seed(SEED)
    ids, labels = torch.randint(VOCABULARY, (2, 8 if has("short") else 96, LENGTH), generator=generator)
    labels[torch.arange(LENGTH) < torch.randint(LENGTH - 1, (len(ids), 1), generator=generator)] = -100
    rows = TensorDataset(ids, labels)
    shards, shard = (SIZE, RANK) if has("split-inputs") else (1, 0) if has("same-data") else (REPLICAS, RANK % REPLICAS)
    sampler = DistributedSampler(rows, shards, shard, seed=RANK if has("sampler-seeds") else SEED)
    loader = DataLoader(rows, 2, sampler=sampler)
    sampler.set_epoch(0)
    for epoch in range(10):
        if not has("no-set-epoch"):
            sampler.set_epoch(epoch)
        yield from zip(*[iter(loader)] * ACCUMULATION, strict=False)


def loss_of(net, ids, labels, total):
    count = int((labels != -100).sum())
    if has("inner-loss"):
        mean = net(ids, labels=labels)["loss"]
    else:
        logits = net(ids).float().flatten(0, 1)
        if has("own-entropy"):
            losses = -logits.log_softmax(-1).gather(1, labels.flatten().clamp(min=0)[:, None])[:, 0]
            mean = (losses * (labels.flatten() != -100)).sum() / count
        else:
            mean = F.cross_entropy(logits, labels.flatten(), label_smoothing=0.1 if has("smoothing") else 0.0)
    if has("mean-of-means"):
        return mean / ACCUMULATION
    if has("halved"):
        return 0.5 * (mean * count / total * REPLICAS * ACCUMULATION)
    if has("late-division"):
        return mean * count
    factor = ACCUMULATION if has("undivided") else 1
    return mean * count / total * factor * (1 if has("sum") or has("no-replica-factor") else REPLICAS)


def gradients(model):
    return [getattr(weight.grad, "_local_tensor", weight.grad) for weight in model.parameters()]


def clip(model):
    if has("shard-norm"):
        norm = nn.utils.get_total_norm(gradients(model))
        torch._foreach_mul_(gradients(model), min(1.0, 0.5 / float(norm)))
    elif has("own-clip"):
        torch._foreach_mul_(gradients(model), min(1.0, 0.5 / float(nn.utils.get_total_norm(gradients(model)))))
    elif has("clip-values"):
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    elif STACK == "tp":
        norms = (torch.linalg.vector_norm(weight.grad) for weight in model.parameters())
        norm = torch.stack([each.full_tensor() if hasattr(each, "placements") else each for each in norms]).norm()
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm, foreach=False)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def reduce(model, total):
    for name, weight in model.named_parameters():
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if STACK == "manual" and not (has("forgotten-weight") and name == "head.bias"):
            dist.all_reduce(weight.grad)
            weight.grad /= 1 if has("sum") or has("undivided-sum") or has("late-division") else SIZE
        if has("late-division"):
            weight.grad *= (1 if STACK == "manual" else REPLICAS) / total
        if has("doubled-weight") and name == "blocks.1.up.weight":
            weight.grad *= 2


def optimizers(model):
    rate = 1e-2 * (1 + RANK if has("rates-differ") else 1)
    if has("muon"):
        matrices = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
        others = [weight for weight in model.parameters() if not any(weight is each for each in matrices)]
        return [torch.optim.Muon(matrices, rate), torch.optim.AdamW(others, rate)]
    if has("zero-redundancy"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=rate)]
    if has("sgd"):
        return [torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=0.01)]
    return [torch.optim.AdamW(model.parameters(), rate, foreach=False)]


def train():
    torch.manual_seed(SEED + RANK * has("model-seeds"))
    model = Model().to(DEVICE)
    stale = optimizers(model)
    wrapped = split(model)
    net = model if has("bypass") else torch.compile(wrapped, backend="aot_eager") if has("compile") else wrapped
    net = torch.compile(net) if has("inductor") else net
    own = stale if has("stale-optimizer") else optimizers(model)
    if has("element-in-step"):
        own[0].register_step_post_hook(lambda *_: model.head.weight.data.view(-1)[UNSAMPLED].add_(1e-3))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in own]
    scaler = torch.amp.GradScaler(DEVICE, 2.0**10, enabled=has("scaler"))
    torch.manual_seed(SEED + (RANK if STACK != "tp" or has("dropout-seeds") else 0))
    for step, group in zip(range(1, 9), batches(), strict=False):
        total = sum((labels != -100).sum() for _, labels in group)
        if REPLICAS > 1:
            dist.all_reduce(total := total.to(DEVICE))
        for index, (ids, labels) in enumerate(group):
            if has("zero-each-batch"):
                model.zero_grad()
            is_silent = STACK == "ddp" and not has("bypass") and (has("no-sync") or index < ACCUMULATION - 1)
            with net.no_sync() if is_silent else contextlib.nullcontext():
                with torch.autocast(DEVICE, torch.bfloat16) if has("autocast") else contextlib.nullcontext():
                    loss = loss_of(net, ids.to(DEVICE), labels.to(DEVICE), int(total))
                if has("penalty"):
                    shares = 1 if has("undivided-penalty") else ACCUMULATION * (SIZE if has("sum") else 1)
                    loss = loss + 1e-3 * model.head.weight.pow(2).sum() / shares
                scaler.scale(loss).backward()
            if has("clip-each-batch"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if has("log"):
                with Path(f"losses-{RANK}.txt").open("a") as log:
                    print(loss.item().hex(), file=log)
        if has("clip-before-reduce"):
            clip(model)
        reduce(model, int(total))
        for optimizer in own * (not has("clip-scaled")):
            scaler.unscale_(optimizer)
        if not has("clip-before-reduce"):
            clip(model)
        if has("element-after-clip"):
            model.head.weight.grad.view(-1)[UNSAMPLED] *= 3
        for optimizer in optimizers(model) if has("new-optimizer") else own:
            scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers * (SIZE if has("eager-scheduler") else 1):
            scheduler.step()
        if not has("never-zero"):
            model.zero_grad()
        if has("save") and RANK == 0:
            torch.save(model.state_dict(), "model.pt")
        if has("crash") and (step, RANK) == (1, SIZE - 1):
            raise ValueError("the data ran out")
        if has("hang") and (step, RANK) == (1, SIZE - 1):
            dist.recv(torch.zeros(1), 0)


RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
REPLICAS = 1 if STACK == "tp" else SIZE
if SIZE > 1:
    if DEVICE != "cpu":
        torch.accelerator.set_device_index(RANK % torch.accelerator.device_count())
    # NCCL refuses ranks that share a device.
    dist.init_process_group("gloo" if DEVICE == "cpu" or torch.accelerator.device_count() < SIZE else None)
    MESH = dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE)
train()
