"""Evidence of data parallelism: replicas that were given different rows end up with the same gradients.

Without it, any model that was merely copied to each rank would pass.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from shardparity.config.plan import Plan
from shardparity.tensors.contents import fingerprint
from shardparity.tensors.host import full_tensor
from shardparity.tensors.mesh import lines_along

_LEAST_SHARE = 0.5

Gradients = dict[str, str]
"""A fingerprint of each gradient that one rank has, leaving out those that are zero."""


def something_to_differentiate(output: Any) -> torch.Tensor | None:
    """Every output counts, so that no weight which the model uses goes without a gradient."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    # Not a plain sum or square, which a final norm would make constant.
    scores = [full_tensor(each).float().sin().mean() for each in tensors]
    return torch.stack(scores).sum() if scores else None


def gradients_of(model: nn.Module) -> Gradients:
    every = ((name, weight.grad) for name, weight in model.named_parameters() if weight.grad is not None)
    local = ((name, each.to_local() if isinstance(each, DTensor) else each) for name, each in every)
    return {name: fingerprint(gradient.to_dense()) for name, gradient in local if gradient.to_dense().any()}


def why_not_replicated(plan: Plan, unsplit: Gradients, ranks: list[Gradients]) -> str | None:
    if sum(map(len, ranks)) < plan.dp * len(unsplit) * _LEAST_SHARE:
        return "no split can be seen along dp: the evidence for it is agreeing gradients, and the twin gave few or none"
    for first, *others in lines_along(plan, "dp"):
        for other in others:
            if differing := sorted(name for name, _ in ranks[first].items() ^ ranks[other].items()):
                return (
                    f"nothing ties the replicas along dp: after a backward pass on different rows, "
                    f"ranks {first} and {other} have different gradients for {differing[0]}. "
                    "If the model leaves some weight unused, DDP needs find_unused_parameters=True"
                )
    return None
