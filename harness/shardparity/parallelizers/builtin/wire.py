"""Moves objects that hold tensors between the ranks along one axis of the mesh, here called stages."""

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from shardparity.parallelizers.builtin.packing import pack, unpack
from shardparity.parallelizers.mesh import gloo_group_like
from shardparity.tensors.contents import as_bytes
from shardparity.tensors.gathering import from_every_rank


@dataclass
class Parcel:
    """An object in transit: a header that says what it is, and one flat buffer for each tensor."""

    header: bytes
    buffers: list[torch.Tensor]

    @property
    def payload(self) -> list[torch.Tensor]:
        return [buffer for buffer in self.buffers if buffer.numel()]


class Wire:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self._home = group, device
        self.stage, self.stages = group.rank(), group.size()
        # Gloo, which ranks that share a device must use, sends from host memory alone.
        self.device = torch.device("cpu") if dist.get_backend(group) == "gloo" else device

    @cached_property
    def over_gloo(self) -> "Wire":
        """Collective. Under NCCL, two ranks that both send before they receive would block each other."""
        return self if dist.get_backend(self.group) == "gloo" else Wire(gloo_group_like(self.group), self._home)

    def peer(self, stage: int) -> int:
        return dist.get_global_rank(self.group, stage)

    def wrap(self, item: Any) -> Parcel:
        description, tensors = pack(item)
        forms = [(tensor.shape, tensor.dtype, tensor.device.type == self._home.type) for tensor in tensors]
        return Parcel(pickle.dumps((description, forms)), [as_bytes(tensor).to(self.device) for tensor in tensors])

    def unwrap(self, parcel: Parcel) -> Any:
        description, forms = pickle.loads(parcel.header)
        tensors = [
            buffer.view(dtype).view(shape).to(self._home if at_home else "cpu")
            for buffer, (shape, dtype, at_home) in zip(parcel.buffers, forms, strict=True)
        ]
        return unpack(description, tensors, self._home)

    def announce(self, parcel: Parcel, stage: int) -> list[Any]:
        """Starts sending the header, and returns the work to wait for."""
        return [dist.isend(part, self.peer(stage), self.group) for part in self._framed(parcel.header)]

    def expect(self, stage: int) -> Parcel:
        """Waits for a header, and returns a parcel whose buffers are ready to be received into."""
        return self._receive_header(lambda part: dist.recv(part, self.peer(stage), self.group))

    def parts(self, item: Any) -> list[torch.Tensor]:
        parcel = self.wrap(item)
        return [*self._framed(parcel.header), *parcel.payload]

    def send(self, item: Any, stage: int) -> None:
        for part in self.parts(item):
            dist.send(part, self.peer(stage), self.group)

    def receive(self, stage: int) -> Any:
        parcel = self.expect(stage)
        for part in parcel.payload:
            dist.recv(part, self.peer(stage), self.group)
        return self.unwrap(parcel)

    def broadcast(self, item: Any, stage: int) -> Any:
        def share(part: torch.Tensor) -> None:
            dist.broadcast(part, self.peer(stage), self.group)

        if stage == self.stage:
            for part in self.parts(item):
                share(part)
            return item
        parcel = self._receive_header(share)
        for part in parcel.payload:
            share(part)
        return self.unwrap(parcel)

    def exchange(self, item: Any) -> list[Any]:
        """Every stage's item, on every stage."""
        own, items = self.wrap(item), []
        for stage, header in enumerate(from_every_rank(own.header, self.group)):
            parcel = own if stage == self.stage else self._awaiting(header)
            for part in parcel.payload:
                dist.broadcast(part, self.peer(stage), self.group)
            items.append(item if parcel is own else self.unwrap(parcel))
        return items

    def _framed(self, header: bytes) -> list[torch.Tensor]:
        body = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        return [torch.tensor([len(header)], device=self.device), body.to(self.device)]

    def _receive_header(self, receive: Any) -> Parcel:
        length = torch.zeros(1, dtype=torch.long, device=self.device)
        receive(length)
        body = self._buffer(int(length))
        receive(body)
        return self._awaiting(body.cpu().numpy().tobytes())

    def _awaiting(self, header: bytes) -> Parcel:
        _, forms = pickle.loads(header)
        return Parcel(header, [self._buffer(shape.numel() * dtype.itemsize) for shape, dtype, _ in forms])

    def _buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


class Mailbox:
    """Messages that are sent without waiting, and taken by key in any order. Ranks are given by any of their stages."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire.over_gloo
        self._arrived: dict[Any, Any] = {}
        self._sending: list[tuple[Any, torch.Tensor]] = []

    def post(self, key: Any, item: Any, stage: int) -> None:
        wire = self._wire
        self._sending = [(work, part) for work, part in self._sending if not work.is_completed()]
        peer = wire.peer(stage % wire.stages)
        self._sending += [(dist.isend(part, peer, wire.group), part) for part in wire.parts((key, item))]

    def take(self, key: Any, stage: int) -> Any:
        while key not in self._arrived:
            self._arrived.update([self._wire.receive(stage % self._wire.stages)])
        return self._arrived.pop(key)

    def wait(self) -> None:
        for work, _ in self._sending:
            work.wait()
