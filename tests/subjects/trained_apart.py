"""Scripts that take one training step on a split model, as a user would, and compare it with the plain model's."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardparity import Plan, pipelined_class
from shardparity.catalog.classes import find_class, load_class
from shardparity.catalog.determinism import for_training
from shardparity.catalog.shrinking.growth import growth_for
from shardparity.catalog.tiny import tiny_config
from shardparity.catalog.units import find_units
from shardparity.catalog.weights import randomize
from shardparity.compare.precision import cast, comparable
from shardparity.evidence.replicas import something_to_differentiate
from shardparity.inputs.make import make_batch
from shardparity.tensors.mesh import replica_of

CPU = torch.device("cpu")


def tiny(class_name, growth=None, attention="eager", **changes):
    model_class = load_class(class_name)
    config = tiny_config(find_class(class_name), model_class.config_class, growth)
    for name, value in changes.items():
        setattr(config, name, value)
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation=attention)
    randomize(model, 0)
    return model.eval()


def split(plain, **plan):
    return pipelined_class(type(plain)).from_transformers(plain, Plan(**plan)).parallelize()


@comparable(torch.float64, on_draw=lambda: None)
def one_step(class_name, plan, changes=None):
    """Outputs and gradients agree, in float64 and after two passes. Returns the rank's share of the block weights."""
    replicas = Plan(**plan).replicas
    plain = cast(tiny(class_name, **{"growth": growth_for(Plan(**plan))} | (changes or {})), torch.float64)
    if class_name.startswith("Reformer"):
        for_training(plain)
    twin, before = split(plain, **plan), copy.deepcopy(plain.state_dict())
    batch = make_batch(plain, find_class(class_name), rows=max(5, 2 * replicas + 1)).to(CPU, torch.float64)
    own = replica_of(Plan(**plan), dist.get_rank())
    share = _block_elements(twin, plain) / _block_elements(plain, plain)

    for shift in (0, 1):
        for replica in range(replicas):
            rows = batch.dealt(replica, replicas).rolled(shift)
            expected = plain(**copy.deepcopy(rows.labelled))
            (something_to_differentiate(expected) / replicas).backward()
            if replica == own:
                actual = twin(**copy.deepcopy(rows.labelled))
                torch.testing.assert_close(_tensors(actual), _tensors(expected))
                something_to_differentiate(actual).backward()

    # Gathering the stepped weights compares every gradient, however it is laid out.
    for model in (plain, twin):
        torch.optim.SGD([*model.parameters(), torch.zeros(1)], lr=1, foreach=False).step()
    stepped, wanted = twin.deparallelize().state_dict(), plain.state_dict()
    largest = max((wanted[name] - before[name]).abs().max() for name in wanted if wanted[name].is_floating_point())
    assert largest > 1e-3
    torch.testing.assert_close(stepped, wanted, atol=1e-8 * float(largest), rtol=1e-9)
    return share


def _tensors(output):
    """Without the cache, which holds a tp rank's own heads."""
    return {name: value for name, value in output.items() if torch.is_tensor(value)}


def _block_elements(model, plain):
    weights = {weight for path in find_units(plain).layers for weight in model.get_submodule(path).parameters()}
    return sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in weights)
