"""Frees the weights of other stages, and gathers them again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardparity.catalog.embedding_and_head import Slot
from shardparity.parallelizers.builtin.patching import put_weight, slots_of
from shardparity.parallelizers.builtin.pipeline.layout import Layout
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.system.errors import UsageError
from shardparity.tensors.contents import digest
from shardparity.tensors.host import to_host


class Placement:
    """A freed weight is None in its module, so `parameters()` and `state_dict()` list this stage's alone.

    Its Parameter object is kept, empty, which preserves ties and tensor hooks. Buffers stay on every rank.
    """

    def __init__(self, model: nn.Module, layout: Layout, wire: Wire, device: torch.device) -> None:
        self._model, self._layout, self._holders, self._wire = model, layout, layout.holders, wire
        self._weights = dict(model.named_parameters())
        self._freed = [name for name in self._weights if wire.stage not in self._holders[name]]
        slots = slots_of(model)
        self._slots = {name: slots[weight] for name, weight in self._weights.items()}

        self._digests: dict[str, str] = {}
        self._senders = {name: min(stages) for name, stages in self._holders.items()}
        self._stand_ins: dict[torch.dtype, torch.Tensor] = {}
        for name in self._freed:
            weight = self._weights[name]
            fill = torch.full((), torch.nan if weight.is_floating_point() else 0, dtype=weight.dtype, device=device)
            weight.grad = None
            weight.data = self._stand_ins.setdefault(weight.dtype, fill).expand(weight.shape)
        self._show_freed(False)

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

    @property
    def held(self) -> dict[str, list[Slot]]:
        return {name: slots for name, slots in self._slots.items() if self._wire.stage in self._holders[name]}

    def note_copies(self) -> None:
        """Call it once the other splits are made, since they change the form of each copy."""
        self._digests = self._digest_copies()

    def settle_copies(self) -> None:
        """Collective. Decides which copy of each shared weight wins, while the model can still stay split."""
        self._senders = self._choose_senders()

    def gather(self) -> None:
        """Collective. Afterwards every rank has every weight and buffer, as changed while split."""
        wire, senders = self._wire, self._senders
        for stage in range(wire.stages):
            mine = stage == wire.stage
            names = [name for name, sender in senders.items() if sender == stage]
            sent = {name: (self._current(name), self._current(name).requires_grad) for name in names} if mine else None
            received = wire.broadcast(sent, stage)
            for name, (value, trainable) in () if mine else received.items():
                self._receive(name, value, trainable)
        self._show_freed(True)

    def _choose_senders(self) -> dict[str, int]:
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
        """Collective. Of the whole weight, so that all ranks of a stage come to the same decision."""
        copies = {name: self._current(name) for name in self.held if name in self._layout.copied}
        copies |= dict(self._model.named_buffers())
        return {name: f"{digest(to_host(tensor))} {tensor.requires_grad}" for name, tensor in copies.items()}

    def _current(self, name: str) -> Any:
        if name not in self._weights:
            return self._model.get_buffer(name)
        return self._slots[name][0].weight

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
            put_weight(self._slots[name], self._weights[name] if shown else None)
