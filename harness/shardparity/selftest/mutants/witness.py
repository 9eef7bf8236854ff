"""Shows that a mutant changes something: a user's call on which the unsplit model differs with it and without."""

from collections.abc import Mapping
from random import Random
from typing import Any

import torch

from shardparity.cases.spec import ModelSpec
from shardparity.catalog.build import build
from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import for_training
from shardparity.selftest.mutants.arguments import make_arguments
from shardparity.selftest.mutants.calls import Call, draw_calls
from shardparity.selftest.mutants.conditions import Condition
from shardparity.selftest.mutants.hosts import Kind
from shardparity.selftest.mutants.mutant import BrokenMutantError, Mutant, Witnessed
from shardparity.selftest.mutants.planting import Fault
from shardparity.selftest.mutants.usage import Usage

# About a thousand ulps of float32.
_LEAST_CHANGE = 1e-4
# A gradient that is zero by cancellation holds nothing but rounding, so none is measured on a smaller scale than this.
_LEAST_SHARE_OF_LARGEST_GRADIENT = 1e-2
_CANDIDATES = 12
_TRIES = 3
_TOKENS_OF_A_SMALL_CALL = 400

Seen = dict[str, torch.Tensor | None]
"""None for an output of which only the presence counts."""


class Witness:
    def __init__(self, spec: ModelSpec, kind: Kind, seed: int) -> None:
        self._models = {name: for_training(build(spec, seed, name).model).eval() for name in ("eager", "sdpa")}
        self.usage = Usage.of(self._models["eager"], kind)

    def find(self, mutant: Mutant, random: Random) -> Witnessed | None:
        conditions = mutant.conditions
        if mutant.place == "argument":
            conditions.append(Condition("given", "+", mutant.target))
        calls = draw_calls(random, self.usage, conditions, mutant.needs_backward, _CANDIDATES)
        small = [call for call in calls if call.size <= _TOKENS_OF_A_SMALL_CALL]
        for call in small[:_TRIES] or sorted(calls, key=lambda call: call.size)[:1]:
            right, faulty = self.observe(self.model_for(call), call, mutant.needs_backward), self.model_for(call)
            Fault(faulty, mutant).plant()
            try:
                change = _change(right, self.observe(faulty, call, mutant.needs_backward))
            except BrokenMutantError as error:
                return Witnessed(mutant, f"{call.in_words(self.usage)}: {error}", is_broken=True)
            except Exception:
                # A fault that stops the model needs no harness to be found, and would flatter the figure.
                return None
            if change:
                return Witnessed(mutant, f"{call.in_words(self.usage)}: {change}")
        return None

    def model_for(self, call: Call) -> Any:
        model = copy_of(self._models[call.facts.attention]).train(call.facts.mode == "train")
        if call.facts.frozen == "something":
            weights = list(model.parameters())
            for weight in weights[: 1 + call.seed % (len(weights) // 2)]:
                weight.requires_grad_(False)
        return model

    def observe(self, model: Any, call: Call, backward: bool) -> Seen:
        arguments = make_arguments(self._models[call.facts.attention], self.usage, call)
        if arguments.before:
            with torch.no_grad():
                model(**arguments.before)
        with torch.set_grad_enabled(backward):
            output: Mapping[str, Any] = model(**arguments.own)
        logits = output["logits"]
        if arguments.real is not None:
            logits = logits[arguments.real[:, -logits.shape[1] :]]
        seen: Seen = dict.fromkeys(name for name, value in output.items() if value is not None)
        seen["logits"] = logits
        # A loss over no labels is NaN.
        if has_loss := "loss" in seen and bool(output["loss"].isfinite()):
            seen["loss"] = output["loss"]
        if backward:
            # Without labels, the user has a loss of their own.
            (output["loss"] if has_loss else (logits * torch.randn_like(logits)).sum()).backward()
            weights = model.named_parameters()
            seen |= {f"the gradient of {name}": weight.grad for name, weight in weights if weight.grad is not None}
        return seen


@torch.no_grad()
def _change(right: Seen, faulty: Seen) -> str | None:
    if odd := sorted(right.keys() ^ faulty.keys()):
        return f"{odd[0]} is {'missing' if odd[0] in right else 'extra'}"
    values = {name: value for name, value in right.items() if value is not None and value.numel()}
    sizes = {name: float(value.abs().max()) for name, value in values.items()}
    gradients = [name for name in values if name.startswith("the gradient")]
    least = _LEAST_SHARE_OF_LARGEST_GRADIENT * max((sizes[name] for name in gradients), default=0)
    sizes |= {name: max(sizes[name], least) for name in gradients}
    changes = {}
    for name, value in values.items():
        if (other := faulty[name]) is None or other.shape != value.shape:
            return f"{name} is no longer finite" if other is None else f"{name} has another shape"
        if sizes[name] > 0:
            changes[name] = float((other - value).abs().nan_to_num(torch.inf).max()) / sizes[name]
    worst = max(changes, key=changes.__getitem__, default=None)
    return f"{worst} moves by {changes[worst]:.2g} of its size" if worst and changes[worst] > _LEAST_CHANGE else None
