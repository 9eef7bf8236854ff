"""An optimizer for each rank's part of the weights, with ZeRO's first two stages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardparity.config.training import Training
from shardparity.tensors.weights import Weights, laid_out_like, local

_CACHED_ELEMENTS = 2**16
State = dict[str, dict[str, torch.Tensor]]
"""By weight, what the optimizer keeps for it."""


def build_optimizer(weights: Iterable[torch.Tensor], training: Training) -> torch.optim.Optimizer:
    groups: Any = [{"params": list(weights)}]
    common: dict[str, Any] = {"lr": training.learning_rate, "weight_decay": training.weight_decay}
    if training.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=training.momentum, **common)
    kind = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, betas=training.betas, eps=training.eps, **common)


class SplitOptimizer:
    """These optimizers act on each element alone, so they are given plain views of this rank's parts."""

    def __init__(self, weights: Weights, training: Training, replicas: dist.ProcessGroup | None) -> None:
        """Under ZeRO, each weight's state belongs to one of the `replicas`."""
        self._weights, self._replicas = weights, replicas if training.zero in (1, 2) else None
        self._frees_gradients = training.zero == 2
        trainable = {name: weight for name, weight in weights.held.items() if weight.requires_grad}
        self._owners = _share_out(trainable, self._replicas.size() if self._replicas else 1)
        own = self._replicas.rank() if self._replicas else 0
        self._views = {name: local(trainable[name]).detach() for name in trainable if self._owners[name] == own}
        self._optimizer = build_optimizer(self._views.values(), training)
        self._copies = weights.copies(list(self._views if self._frees_gradients else trainable))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around a backward pass. Under ZeRO 2, a replica afterwards keeps the gradients of its own weights alone."""
        earlier = {name: weight.grad for name, weight in self._weights.held.items() if self._frees_gradients}
        for name in earlier:
            self._weights.held[name].grad = None
        yield
        for name, weight in self._weights.held.items() if earlier else ():
            parts = [part for part in (earlier[name], weight.grad) if part is not None and name in self._views]
            weight.grad = sum(parts[1:], parts[0]) if parts else None

    def gradients(self) -> dict[str, torch.Tensor]:
        """This rank's parts, which may be scaled in place."""
        found = {}
        for name, weight in self._weights.held.items():
            if isinstance(weight.grad, DTensor) and isinstance(weight, DTensor):
                weight.grad = weight.grad.redistribute(placements=weight.placements)
            if weight.grad is not None and name in self._copies:
                found[name] = local(weight.grad)
        return found

    def norm(self, gradients: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
        """Over all ranks, with each element counted once however many hold it."""
        squares = torch.zeros((), dtype=torch.float64, device=device)
        for name, gradient in gradients.items():
            # On the CPU, a float64 copy of the whole would be slow to allocate. A part stays in the cache.
            is_large = gradient.is_cpu and not gradient.is_sparse and gradient.numel() > _CACHED_ELEMENTS
            for part in gradient.reshape(-1).split(_CACHED_ELEMENTS) if is_large else [gradient]:
                squares += torch.linalg.vector_norm(part, dtype=torch.float64) ** 2 / self._copies[name]
        if self._weights.distributed:
            dist.all_reduce(squares)
        return squares.sqrt()

    def step(self, gradients: dict[str, torch.Tensor], rate: float) -> None:
        held = self._weights.held
        for name, view in self._views.items():
            view.data, view.grad = local(held[name]).detach(), None
            view.grad = gradients.get(name)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        for name, owner in self._owners.items() if self._replicas else ():
            dist.broadcast(local(held[name]).detach(), group=self._replicas, group_src=owner)

    @property
    def state(self) -> State:
        """Of the weights whose state this rank keeps. A tensor with an entry for each element is laid out like them."""
        held = self._weights.held
        return {
            name: {key: value if key == "step" else laid_out_like(held[name], value) for key, value in kept.items()}
            for name, view in self._views.items()
            if (kept := self._optimizer.state.get(view))
        }

    def restore(self, state: State) -> None:
        self._optimizer.state.clear()
        for name in state.keys() & self._views.keys():
            self._optimizer.state[self._views[name]] = {key: local(value) for key, value in state[name].items()}


def _share_out(weights: dict[str, Any], ranks: int) -> dict[str, int]:
    loads, owners = [0] * ranks, {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owner = owners[name] = loads.index(min(loads))
        loads[owner] += weights[name].numel()
    return owners
