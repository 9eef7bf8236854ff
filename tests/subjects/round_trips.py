"""A row split that can be undone, and one way for each thing to come back wrong."""

import torch
import torch.distributed as dist
from torch import nn

import splits


class Undoable:
    def parallelize(self, model, context):
        self.originals = [layer.output.dense for layer in model.base_model.encoder.layer]
        splits.rows(model, context.mesh)
        for layer, original in zip(model.base_model.encoder.layer, self.originals, strict=True):
            layer.output.dense.weight.requires_grad_(original.weight.requires_grad)
        return model

    def deparallelize(self, model, context):
        fault = context.options.get("fault")
        for layer, original in zip(model.base_model.encoder.layer, self.originals, strict=True):
            shard = layer.output.dense.weight.detach()
            shards = [torch.empty_like(shard) for _ in range(context.mesh.size())]
            dist.all_gather(shards, shard)
            if fault != "stale":
                original.weight.data = torch.cat(shards[::-1] if fault == "order" else shards, dim=1)
            if fault != "still split":
                layer.output.dense = original.train(layer.training)
        FAULTS.get(fault, lambda model: None)(model)
        return model


class OnlyOnce(Undoable):
    def parallelize(self, model, context):
        again, self.used = hasattr(self, "used"), True
        super().parallelize(model, context)
        for layer in model.base_model.encoder.layer:
            layer.output.dense.biases += again
        return model


class Idle:
    def parallelize(self, model, context):
        return model

    deparallelize = parallelize


def _untie(model):
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())


def _forget_hooks(model):
    for module in model.modules():
        module._forward_hooks.clear()


def _last_bit_on_rank_one(model):
    weight = model.base_model.embeddings.LayerNorm.weight.data
    if dist.get_rank() == 1:
        weight[5] = torch.nextafter(weight[5], weight[5] * 2)


def _subclass(model):
    norm = model.base_model.embeddings.LayerNorm
    norm.__class__ = type("ShardedLayerNorm", (nn.LayerNorm,), {})


def _patch_forward(model):
    norm = model.base_model.embeddings.LayerNorm
    norm.forward = norm.forward


FAULTS = {
    "untied": _untie,
    "frozen": lambda model: model.get_input_embeddings().requires_grad_(False),
    "thawed": lambda model: model.requires_grad_(True),
    "hook left": lambda model: model.base_model.embeddings.register_forward_pre_hook(lambda *_: None),
    "hook lost": _forget_hooks,
    "padding_idx": lambda model: setattr(model.get_input_embeddings(), "padding_idx", None),
    "eval": lambda model: model.eval(),
    "config": lambda model: setattr(model.config, "num_attention_heads", 2),
    "dtype": lambda model: model.double(),
    "device": lambda model: model.base_model.encoder.layer[0].to("meta"),
    "buffer": lambda model: model.base_model.embeddings.token_type_ids.fill_(1),
    "last bit": _last_bit_on_rank_one,
    "module type": _subclass,
    "patched": _patch_forward,
}
