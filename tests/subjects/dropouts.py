"""BERT with its MLPs split, and its dropout written again: rightly, or with one fault."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import splits


class _Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states, mask):
        ctx.save_for_backward(mask.roll(1, 0))
        return states * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


class OwnDropout(nn.Module):
    def __init__(self, original, fault):
        super().__init__()
        self.p, self.fault, self.was_training = original.p, fault, original.training
        self.train(original.training)

    def forward(self, states):
        fault = self.fault
        if fault == "lost" or not (self.was_training if fault == "mode fixed" else self.training):
            return states
        seed = int(torch.randint(2**31, ())) + dist.get_rank() * (fault == "ranks apart")
        chance = torch.Generator().manual_seed(1 if fault == "same every pass" else seed)
        shape = states.shape[1:] if fault == "rows alike" else states.shape
        kept = torch.rand(shape, generator=chance) >= self.p * (2.5 if fault == "too many" else 1)
        if fault == "other mask in backward":
            return _Forgetful.apply(states, kept / (1 - self.p))
        return states * kept / (1 if fault == "unscaled" else 1 - self.p)


def rewritten(model, mesh, fault=""):
    for layer in model.base_model.encoder.layer:
        layer.output.dropout = OwnDropout(layer.output.dropout, fault)
    return splits.dtensor_mlp(model, mesh)


def recomputed(model, mesh, same_masks):
    for layer in model.base_model.encoder.layer:
        layer.forward = lambda *args, own=layer.forward, **kwargs: checkpoint(
            own, *args, use_reentrant=False, preserve_rng_state=same_masks, **kwargs
        )
    return splits.dtensor_mlp(model, mesh)


class ByRunsOfTokens(nn.Dropout):
    """Each rank draws for its own tokens. The masks are gathered, so that the rest of the layer stays as it is."""

    def forward(self, states):
        if not self.training:
            return states
        seed = int(torch.randint(2**31, ())) + dist.get_rank() * self.is_apart
        own = states.tensor_split(2, 1)[dist.get_rank()]
        kept = torch.rand(own.shape, generator=torch.Generator().manual_seed(seed)) >= self.p
        masks = [None, None]
        dist.all_gather_object(masks, torch.where(kept, own.detach(), 0).ne(0).tolist())
        return states * torch.cat([torch.tensor(mask) for mask in masks], 1) / (1 - self.p)


def by_runs_of_tokens(model, mesh, is_apart):
    output = model.base_model.encoder.layer[1].output
    output.dropout = ByRunsOfTokens(output.dropout.p).train(model.training)
    output.dropout.is_apart = is_apart
    return splits.dtensor_mlp(model, mesh)
