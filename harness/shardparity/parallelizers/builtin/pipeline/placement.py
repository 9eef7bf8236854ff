"""Frees the weights of other stages, and gathers them again."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardparity.compare.observation import digest
from shardparity.core.errors import UsageError
from shardparity.parallelizers.builtin.pipeline.layout import Layout
from shardparity.parallelizers.builtin.pipeline.wire import Wire


class Placement:
    """A freed weight is None in its module, so `parameters()` and `state_dict()` list this stage's alone.

    Its Parameter object is kept, empty, which preserves ties and tensor hooks. Buffers stay on every rank.
    """

    def __init__(self, model: nn.Module, layout: Layout, wire: Wire, device: torch.device) -> None:
        self._model, self._holders, self._wire = model, layout.holders, wire
        self._weights = dict(model.named_parameters())
        self._first_device = next(model.parameters()).device
        self._freed = [name for name in self._weights if wire.stage not in self._holders[name]]
        names = {id(weight): name for name, weight in self._weights.items()}
        self._slots: dict[str, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in model.modules():
            for slot, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                self._slots[names[id(weight)]].append((module, slot))

        self._digests = self._digest_copies()
        self._stand_ins: dict[torch.dtype, torch.Tensor] = {}
        for name in self._freed:
            weight = self._weights[name]
            fill = torch.full((), torch.nan if weight.is_floating_point() else 0, dtype=weight.dtype, device=device)
            weight.grad = None
            weight.data = self._stand_ins.setdefault(weight.dtype, fill).expand(weight.shape)
        self._show_freed(False)
        model.to(device)

    @property
    def stand_ins(self) -> list[torch.Tensor]:
        return list(self._stand_ins.values())

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """The glue asks weights for their dtype, device and shape, whichever stage holds them."""
        self._show_freed(True)
        try:
            yield
        finally:
            self._show_freed(False)

    def gather(self) -> None:
        """Collective. Afterwards every rank has every weight and buffer, as changed while split."""
        wire, senders = self._wire, self._senders()
        for stage in range(wire.stages):
            mine = stage == wire.stage
            names = [name for name, sender in senders.items() if sender == stage]
            sent = {name: (self._current(name), self._current(name).requires_grad) for name in names} if mine else None
            received = wire.broadcast(sent, stage)
            for name, (value, trainable) in () if mine else received.items():
                self._receive(name, value, trainable)
        self._show_freed(True)
        self._model.to(self._first_device)

    def _senders(self) -> dict[str, int]:
        """Of several copies, the one that changed. Refuses weights whose copies changed in different ways."""
        changed = {name: now for name, now in self._digest_copies().items() if now != self._digests.get(name)}
        senders = {name: min(stages) for name, stages in self._holders.items()}
        reports = self._wire.exchange(changed)
        for name in dict.fromkeys(name for report in reports for name in report):
            versions = {report[name]: stage for stage, report in enumerate(reports) if name in report}
            if len(versions) > 1 and name in self._weights:
                raise UsageError(
                    f"the copies of {name} were changed in different ways on stages {sorted(versions.values())}; "
                    "make them equal, then call deparallelize() again"
                )
            senders[name] = min(versions.values())
        return senders

    def _digest_copies(self) -> dict[str, str]:
        shared = [name for name, stages in self._holders.items() if len(stages) > 1 and self._wire.stage in stages]
        copies = {name: self._current(name) for name in shared} | dict(self._model.named_buffers())
        return {name: f"{digest(tensor.cpu())} {tensor.requires_grad}" for name, tensor in copies.items()}

    def _current(self, name: str) -> Any:
        if name not in self._weights:
            return self._model.get_buffer(name)
        module, slot = self._slots[name][0]
        return module._parameters[slot]

    def _receive(self, name: str, value: torch.Tensor, trainable: bool) -> None:
        if name in self._weights:
            weight = self._weights[name] if name in self._freed else self._current(name)
            weight.data = value
            weight.requires_grad_(trainable)
        else:
            owner, _, slot = name.rpartition(".")
            self._model.get_submodule(owner)._buffers[slot] = value

    def _show_freed(self, shown: bool) -> None:
        for name in self._freed:
            for module, slot in self._slots[name]:
                module._parameters[slot] = self._weights[name] if shown else None
