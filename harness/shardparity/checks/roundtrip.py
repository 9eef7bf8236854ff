"""After `deparallelize`, the model is the one that went in, bit for bit, and can be split again."""

from typing import Any

import torch
from torch import nn

from shardparity.compare.observation import Observation, main_value
from shardparity.subjects.model_state import ModelState
from shardparity.subjects.subject import Subject
from shardparity.system.errors import one_line
from shardparity.tensors.contents import digest
from shardparity.tensors.flattening import flatten


def observe(subject: Subject) -> Observation:
    model, seen = subject.model, Observation()
    _leave_marks(model)
    state = ModelState(model)

    def run(subject_model: Any) -> Any:
        arguments = subject.fresh_batch().labelled
        with subject.running(), torch.no_grad():
            return subject_model(**arguments)

    twin = subject.split(model)
    first, repeated = _digests(run(twin)), _digests(run(twin))
    if first != repeated:
        subject.unavailable_if_unsplit("the unsplit model gives different bits when it is called twice")
    model = subject.join(twin)
    # Called before it is described: a forward pass sets some attributes, and a stage runs only part of one.
    try:
        output = run(model)
    except Exception as error:
        if subject.is_reference:
            raise
        output = f"raised {one_line(error)}"
    state.describe(model, seen, "joined")
    seen.add_exact("joined: output", output)
    seen.main = main_value(dict(flatten(output, "joined: output")))
    subject.calls.keep(seen)

    if subject.ranks.any(not state.has_same_frame(model)):
        subject.unavailable_if_unsplit("the unsplit model adds, drops or reshapes weights when it is called")
        # Splitting it again would raise, and bury what has been found. The values left out fail the check.
        return seen

    # The second trip is made in training mode, to show a join that settles on either mode.
    twin = subject.split(model.train())
    second = _digests(run(twin.eval()))
    # Whether a split is right is for `forward` to say. Here it need only be the same split, if it can repeat itself.
    seen.values["second split gives the first one's output"] = second == first or first != repeated
    with torch.no_grad():
        for weight in twin.train().parameters():
            # Doubling is exact and acts on each element alone, so it means the same however the weight is cut.
            weight.mul_(2)
    state.describe(subject.join(twin), seen, "changed while split", settings=False)
    return seen


def _leave_marks(model: nn.Module) -> None:
    """A frozen weight and a user's hook, since their defaults would survive being reset."""
    weights = list(model.parameters())
    weights[len(weights) // 2].requires_grad_(False)
    owners = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None]
    owners[len(owners) // 2].register_forward_hook(_users_hook)


def _users_hook(module: nn.Module, args: Any, output: Any) -> None:
    """Does nothing. It only has to be there still."""


def _digests(output: Any) -> dict[str, Any]:
    return {name: digest(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for name, leaf in flatten(output)}
