"""Embeddings and projections whose slices are held by different stages.

Before a call, the stages look up the ids that it is likely to need, each in its own slices. The projection comes after
the last layer, when the other stages are idle, so the last stage asks them for their slices of the scores.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from shardparity.catalog.embedding_and_head import EndLayer, Ends
from shardparity.config.plan import Plan
from shardparity.parallelizers.builtin.collectives import Ranks
from shardparity.parallelizers.builtin.patching import Undo, first_of, with_first
from shardparity.parallelizers.builtin.pipeline.tape import Failure
from shardparity.parallelizers.builtin.rows import look_up, require_known, take_ids
from shardparity.parallelizers.builtin.wire import Wire
from shardparity.parallelizers.wrapping import Forward, around


def slices_by_stage(ends: Ends, plan: Plan) -> dict[EndLayer, tuple[int, ...]]:
    """The layers to spread. One whose weight is tied to theirs is spread alike."""
    asked = {layer: counts for layer in ends.layers if (counts := plan.slices_per_stage(layer.end))}
    homes = {"embedding": 0, "projection": -1}
    if all(counts[homes[layer.end]] == sum(counts) for layer, counts in asked.items()):
        return {}
    by_matrix = {id(layer.matrix): counts for layer, counts in asked.items()}
    return {
        layer: asked.get(layer, by_matrix[id(layer.matrix)]) for layer in ends.layers if id(layer.matrix) in by_matrix
    }


def reason_not_to_spread(layers: Mapping[EndLayer, tuple[int, ...]]) -> str | None:
    first_users: dict[int, EndLayer] = {}
    for layer, counts in layers.items():
        if not layer.is_plain or (layer.end == "embedding" and not layer.is_table):
            return f"the slices of {layer.path} cannot be held by other stages; {layer.end}_slices would work"
        other = first_users.setdefault(id(layer.matrix), layer)
        if _rows_by_stage(layer, counts) != _rows_by_stage(other, layers[other]):
            return f"{layer.path} is tied to {other.path}, so both need the same share of slices on each stage"
    return None


def _rows_by_stage(layer: EndLayer, counts: tuple[int, ...]) -> list[range]:
    stops = [layer.rows * count // sum(counts) for count in accumulate(counts)]
    return [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


class MissingRowsError(RuntimeError):
    """The model looked up ids that are in none of its arguments. The call is made again with them."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids)
        self.ids = ids


@dataclass
class Fetched:
    ids: torch.Tensor
    output: Any
    """What the table gives for each of them."""


class Spread:
    def __init__(self, layers: Mapping[EndLayer, tuple[int, ...]], wire: Wire) -> None:
        self.rows = {layer: _rows_by_stage(layer, counts) for layer, counts in layers.items()}
        self.wire, self.ranks = wire, Ranks(wire.group)
        self.on_own_rows: dict[EndLayer, Forward] = {}
        self._unsplit = {layer: layer.module.forward for layer in layers}
        self._service: Service | None = None

    def narrow(self, undo: Undo) -> None:
        owners = {slot.weight: layer for layer in self.rows for slot in layer.axes}
        for weight, layer in owners.items():
            own = self.rows[layer][self.wire.stage]
            weight.data, weight.grad = weight.data[own.start : own.stop].clone(), None
            undo.callback(self._widen, weight)

    def install(self, undo: Undo) -> None:
        """Call it after the other splits, which then act on this stage's rows."""
        for layer in self.rows:
            self.on_own_rows[layer] = layer.module.forward
            undo.callback(around(layer.module, partial(self._answer, layer)))

    def fetch(self, wanted: torch.Tensor) -> dict[EndLayer, Fetched]:
        """Collective."""
        fetched = {}
        for layer in (layer for layer in self.rows if layer.is_table):
            ids, own = wanted[(wanted >= 0) & (wanted < layer.rows)], self.rows[layer][self.wire.stage]
            none = {slot: wanted.new_empty(0, slot.weight.shape[1], dtype=slot.weight.dtype) for slot in layer.axes}
            forward, table = (self.on_own_rows[layer], {}) if own else (self._unsplit[layer], none)
            output = look_up(layer, forward, ids, own, table)
            fetched[layer] = Fetched(ids, with_first(output, self.ranks.sum(first_of(output))))
        return fetched

    @contextlib.contextmanager
    def serving(self, fetched: dict[EndLayer, Fetched]) -> Iterator["Service"]:
        self._service = Service(self, fetched)
        try:
            yield self._service
        finally:
            self._service = None

    def _answer(self, layer: EndLayer, _: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._service is None:
            raise RuntimeError(f"{layer.path} is spread over the stages; call the whole model, or deparallelize() it")
        given = take_ids(args, kwargs)[0]
        return self._service.embed(layer, given) if layer.is_table else self._service.project(layer, given)

    def _widen(self, weight: nn.Parameter) -> None:
        weight.data = torch.cat([part.to(weight.device) for part in self.wire.exchange(weight.data)])


@dataclass(frozen=True)
class _Request:
    """From the last stage: project `tensor` with a layer, or pass it back as the gradient of an earlier projection."""

    number: int
    tensor: torch.Tensor
    is_gradient: bool = False


@dataclass
class Service:
    """The spread layers, during one call and its backward pass."""

    spread: Spread
    fetched: dict[EndLayer, Fetched]
    _projections: list[tuple[EndLayer, torch.Tensor, Any]] = field(default_factory=list)

    def embed(self, layer: EndLayer, ids: torch.Tensor) -> Any:
        require_known(ids, layer.rows)
        fetched = self.fetched[layer]
        if len(missing := ids[~torch.isin(ids, fetched.ids)]):
            raise MissingRowsError(missing.unique().tolist())
        places = torch.searchsorted(fetched.ids, ids.long().contiguous())
        return with_first(fetched.output, first_of(fetched.output)[places])

    def project(self, layer: EndLayer, states: torch.Tensor) -> torch.Tensor:
        wire, number, differentiable = self.spread.wire, len(self._projections), torch.is_grad_enabled()
        if wire.stage != wire.stages - 1:
            raise RuntimeError(f"{layer.path} comes before the last layer, so its slices cannot be spread")

        def forward() -> torch.Tensor:
            with torch.set_grad_enabled(differentiable):
                return torch.cat(self._ask(_Request(list(self.spread.rows).index(layer), states)), -1)

        def backward(gradient: torch.Tensor) -> Any:
            return sum(self._ask(_Request(number, gradient, is_gradient=True)))

        scores: torch.Tensor = _Asked.apply(forward, backward, states, torch.zeros((), requires_grad=True))
        return scores

    def until_answered(self, answer: Any) -> Any:
        """Collective. The last stage's `answer`, for which the others wait while they serve its requests."""
        wire, last = self.spread.wire, self.spread.wire.stages - 1
        while isinstance(message := wire.broadcast(answer, last), _Request):
            wire.send(self._serve(message), last)
        return message

    def _ask(self, request: _Request) -> list[torch.Tensor]:
        wire = self.spread.wire
        wire.broadcast(request, wire.stage)
        own = self._serve(request)
        parts: list[Any] = [*(wire.receive(stage) for stage in range(wire.stage)), own]
        for failure in (part for part in parts if isinstance(part, Failure)):
            raise failure.noted()
        return parts

    def _serve(self, request: _Request) -> torch.Tensor | Failure:
        stage = self.spread.wire.stage
        try:
            if request.is_gradient:
                layer, states, scores = self._projections[request.number]
                own = self.spread.rows[layer][stage]
                scores.backward(request.tensor[..., own.start : own.stop])
                return torch.zeros_like(states) if states.grad is None else states.grad
            layer = list(self.spread.rows)[request.number]
            states = request.tensor.detach().requires_grad_(torch.is_grad_enabled())
            own = self.spread.rows[layer][stage]
            scores = self.spread.on_own_rows[layer](states) if own else states[..., :0]
            # The copy is whole, where a tensor split would keep the logits apart for the loss.
            self._projections.append((layer, states, whole := scores.clone()))
            return torch.Tensor.detach(whole)
        except Exception as error:
            return Failure(stage, error)


class _Asked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *_: torch.Tensor) -> Any:
        ctx.ask = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, ctx.ask(gradient), None
