"""Where in a model a fault can lie, found by calling it."""

from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch

from shardparity.selftest.mutants.calls import Call, draw_calls
from shardparity.selftest.mutants.conditions import Condition
from shardparity.selftest.mutants.planting import with_first_tensor
from shardparity.selftest.mutants.witness import Witness

_PLAIN_CALL = ("cache=empty", "call=later", "mask=none", "given-encoder_outputs", "given-logits_to_keep")


@dataclass(frozen=True)
class Place:
    name: str
    rows: int | None = None
    tokens: int | None = None
    """The axes, where it has them."""


def find_places(witness: Witness) -> tuple[list[Place], list[Place]]:
    """The outputs of the modules that a call reaches, and their weights. An axis is known by what it grows with."""
    usage = witness.usage
    (call,) = draw_calls(Random(0), usage, [Condition.parse(text) for text in _PLAIN_CALL], False, 1)
    given = {usage.main_input} | {"decoder_input_ids", "interpolate_pos_encoding"} & {*usage.optional}

    def shapes(rows: int, length: int) -> dict[str, torch.Size]:
        target = call.facts.target_length and length
        facts = replace(call.facts, given=frozenset(given), rows=rows, length=length, target_length=target)
        tokens = length**2 if usage.kind == "image" else length
        return _shapes(witness, replace(call, facts=replace(facts, position=length - 1), tokens=tokens))

    plain, more_rows, longer = shapes(2, 6), shapes(3, 6), shapes(2, 7)
    # The model's own first output is the loss, whenever it has one.
    outputs = [
        Place(name, _grown(shape, more_rows[name]), _grown(shape, longer[name])) if name else Place(name)
        for name, shape in plain.items()
    ]
    weights = [
        Place(name, rows=0)
        for name, _ in witness.model_for(call).named_parameters(remove_duplicate=False)
        if name.rpartition(".")[0] in plain
    ]
    return outputs, weights


def _shapes(witness: Witness, call: Call) -> dict[str, torch.Size]:
    model, shapes = witness.model_for(call), dict[str, torch.Size]()

    def note(name: str, tensor: torch.Tensor) -> torch.Tensor:
        shapes[name] = tensor.shape
        return tensor

    def hook(name: str, _: Any, __: Any, output: Any) -> None:
        with_first_tensor(output, partial(note, name))

    for name, module in model.named_modules():
        module.register_forward_hook(partial(hook, name))
    witness.observe(model, call, backward=False)
    return shapes


def _grown(before: torch.Size, after: torch.Size) -> int | None:
    return next((axis for axis, sizes in enumerate(zip(before, after, strict=True)) if sizes[0] != sizes[1]), None)
