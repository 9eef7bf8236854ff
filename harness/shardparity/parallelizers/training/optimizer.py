"""An optimizer for each rank's part of the weights, with ZeRO's first two stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardparity.config.training import ELEMENTWISE, Training
from shardparity.parallelizers.training.whole_optimizers import Optimizers
from shardparity.tensors.contents import sum_of_squares
from shardparity.tensors.weights import Weights, laid_out_like, local

State = dict[str, dict[str, Any]]
"""By weight, what the optimizer keeps for it."""


def is_by_element(kind: str, value: Any, weight: torch.Tensor) -> bool:
    """Whether this part of an optimizer's state has an entry for each element of the weight."""
    return kind != "step" and isinstance(value, torch.Tensor) and value.shape == weight.shape


class SplitOptimizer:
    """One that acts on each element alone is given plain views of this rank's parts, and any other the weights."""

    def __init__(self, model: nn.Module, weights: Weights, training: Training, mesh: DeviceMesh | None) -> None:
        """Under ZeRO, each weight's state belongs to one replica."""
        self._weights, self._replicas = weights, mesh.get_group("dp") if mesh and training.zero in (1, 2) else None
        self._frees_gradients = training.zero == 2
        trainable = {name: weight for name, weight in weights.held.items() if weight.requires_grad}
        self._owners = _share_out(trainable, self._replicas.size() if self._replicas else 1)
        own = self._replicas.rank() if self._replicas else 0
        self._has_views = training.optimizer in ELEMENTWISE
        mine = {name: weight for name, weight in trainable.items() if self._owners[name] == own}
        self._views = {name: local(weight).detach() if self._has_views else weight for name, weight in mine.items()}
        self._optimizers = Optimizers.of(model, self._views, training, mesh)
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
            squares += sum_of_squares(gradient) / self._copies[name]
        if self._weights.distributed:
            dist.all_reduce(squares)
        return squares.sqrt()

    def step(self, gradients: dict[str, torch.Tensor], number: int) -> None:
        held, views = self._weights.held, self._views if self._has_views else {}
        for name, view in views.items():
            view.data, view.grad = local(held[name]).detach(), None
            view.grad = gradients.get(name)
            if view.grad is not None and view.is_contiguous() and not view.grad.is_sparse:
                view.grad = view.grad.contiguous()
        self._optimizers.step(number)
        for view in views.values():
            view.grad = None
        for name, owner in self._owners.items() if self._replicas else ():
            dist.broadcast(local(held[name]).detach(), group=self._replicas, group_src=owner)

    @property
    def state(self) -> State:
        """Of the weights whose state this rank keeps. A tensor with an entry for each element is laid out like them."""
        held, state = self._weights.held, State()
        for name, view in self._views.items():
            if kept := self._optimizers.state_of(view):
                parts = (key for key, value in kept.items() if self._has_views and is_by_element(key, value, view))
                state[name] = kept | {key: laid_out_like(held[name], kept[key]) for key in parts}
        return state

    @property
    def settings(self) -> State:
        return {name: own for name, view in self._views.items() if (own := self._optimizers.settings_of(view))}

    def restore(self, state: State) -> None:
        own = {self._views[name]: state[name] for name in state.keys() & self._views.keys()}
        if self._has_views:
            own = {view: {key: local(value) for key, value in kept.items()} for view, kept in own.items()}
        self._optimizers.restore(own)


def _share_out(weights: dict[str, Any], ranks: int) -> dict[str, int]:
    loads, owners = [0] * ranks, {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owner = owners[name] = loads.index(min(loads))
        loads[owner] += weights[name].numel()
    return owners
