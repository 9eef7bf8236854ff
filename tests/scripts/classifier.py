"""A small classifier under `mp.spawn` and DDP: `classifier.py [WORD...]`. Each word is a variation or a fault."""

import socket
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

WORDS = sys.argv[1:]


def has(word):
    return word in WORDS


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def loader(rank):
    generator = torch.Generator().manual_seed(0)
    rows = TensorDataset(torch.randn(128, 12, generator=generator), torch.randint(5, (128,), generator=generator))
    if has("split-seeds"):
        return DataLoader(Subset(rows, torch.randperm(128)[rank::2].tolist()), 4)
    if has("shared-labels"):
        return DataLoader(Stream([(inputs + rank, label) for inputs, label in rows]), 4)
    if has("worker-copies"):
        own = Stream([rows[index] for index in range(rank, 128, 2)])
        return DataLoader(own, 4, num_workers=2, multiprocessing_context="fork")
    return DataLoader(rows, 4, sampler=DistributedSampler(rows))


def loss_of(net, inputs, labels, rank):
    logits = net(inputs)
    if has("mixup"):
        share = float(torch.rand(()))
        return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels.flip(0))
    if has("gather"):
        parts = [torch.empty_like(logits) for _ in range(2)]
        dist.all_gather(parts, logits.detach())
        parts[rank] = logits
        return F.cross_entropy(torch.cat(parts) @ torch.cat(parts).T, torch.arange(8).flip(0))
    if has("further-term"):
        return F.cross_entropy(logits, labels) + 0.5 * logits.square().mean()
    if has("distillation"):
        soft = F.kl_div(logits.log_softmax(-1), inputs[:, :5].softmax(-1), reduction="batchmean")
        return (0.5 if has("blend") else 1) * F.cross_entropy(logits, labels) + (0.5 if has("blend") else 1) * 4 * soft
    if has("half-a-term"):
        return 2 * (F.mse_loss(logits, inputs[:, :5], reduction="sum") / len(inputs) + 0.5 * logits.exp().mean())
    return F.cross_entropy(logits, labels)


def train(rank, port):
    torch.manual_seed(rank)
    model, teacher = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 5)), nn.Linear(12, 12)
    if has("batch-norm"):
        model.insert(1, nn.BatchNorm1d(16, track_running_stats=False))
    # Trial calls, before the ranks are known and before the weights are broadcast.
    model(torch.zeros(2, 12))
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    own = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), *[own] * has("own-weight")], 0.1, momentum=0.5)
    model(torch.zeros(2, 12))
    net = nn.parallel.DistributedDataParallel(model)
    if has("teacher-on-one-rank"):
        nn.init.eye_(teacher.weight), nn.init.zeros_(teacher.bias)
    if has("state-on-one-rank") and rank == 0:
        optimizer.state.update({each: {"momentum_buffer": torch.ones_like(each)} for each in model.parameters()})
    for inputs, labels in loader(rank):
        with torch.no_grad():
            inputs = teacher(inputs) if has("teacher-seeds") or has("teacher-on-one-rank") else inputs
            teacher.bias += 0.1 * (rank == 0 and has("teacher-on-one-rank"))
        if has("sam"):
            loss_of(net, inputs, labels, rank).backward()
            for weight in model.parameters():
                weight.data += 0.05 * weight.grad
            optimizer.zero_grad()
        loss = loss_of(net, inputs, labels, rank)
        (loss * own if has("own-weight") else loss).backward()
        for weight in model.parameters() if has("clamp") else ():
            weight.grad.clamp_(-0.02, 0.02)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free = probe.getsockname()[1]
    torch.multiprocessing.spawn(train, (free,), 2)
