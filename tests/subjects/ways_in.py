"""Each way to bring a parallelizer or a model of one's own."""

import torch
import torch.distributed as dist
from torch import nn
from transformers import BertForMaskedLM, BertModel

import ordinary
import splits
import training_faults
from shardparity import Shard, register_model
from shardparity.parallelizers.builtin import BuiltinParallelizer


class FromFolder:
    def from_pretrained(self, model_class, folder, context, **settings):
        model = model_class.from_pretrained(folder, **settings)
        if context.options.get("forgets_a_norm"):
            model.bert.encoder.layer[1].output.LayerNorm.reset_parameters()
        return splits.dtensor_mlp(model, context.mesh)


class Interleaved:
    """Each rank has every second feature, which no search by contents finds."""

    def parallelize(self, model, context):
        return training_faults.plain_shards(_even_features_first(model), context.mesh)


class InterleavedAndDeclared(Interleaved):
    def shards(self, model, context):
        own, declared = range(dist.get_rank(), context.options.get("end", 80), 2), {}
        for prefix in (f"bert.encoder.layer.{number}" for number in range(4)):
            first, second = f"{prefix}.intermediate.dense", f"{prefix}.output.dense"
            declared[f"{first}.matrix"] = Shard(f"{first}.weight", 0, own)
            declared[f"{first}.shift"] = Shard(f"{first}.{context.options.get('bias', 'bias')}", 0, own)
            declared[f"{second}.matrix"] = Shard(f"{second}.weight", -1, own)
        return declared


def _even_features_first(model):
    order = torch.arange(80).view(40, 2).T.flatten()
    for layer in model.base_model.encoder.layer:
        first, second = layer.intermediate.dense, layer.output.dense
        first.weight.data, first.bias.data = first.weight.data[order], first.bias.data[order]
        second.weight.data = second.weight.data[:, order]
    return model


class InferenceOnly(Interleaved):
    unsupported_checks = dict.fromkeys(["gradients", "training", "checkpoint"], "it does not train")


class _InPlace:
    def parallelize(self):
        self.whole = [layer.output.dense for layer in self.base_model.encoder.layer]
        splits.rows(self, torch.distributed.init_device_mesh("cpu", (self.plan.tp,)))

    def deparallelize(self):
        for layer, dense in zip(self.base_model.encoder.layer, vars(self).pop("whole"), strict=True):
            parts = [torch.empty_like(layer.output.dense.weight) for _ in range(2)]
            dist.all_gather(parts, layer.output.dense.weight.data)
            dense.weight.data, layer.output.dense = torch.cat(parts, 1), dense.train(layer.training)


class SplitBert(_InPlace, BertModel):
    pass


class NeverJoins(_InPlace, BertForMaskedLM):
    def deparallelize(self):
        pass


REGISTRY = {BertModel: SplitBert, BertForMaskedLM: NeverJoins}
NO_CLASSES = {"bert": SplitBert}


class Stack(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), activation) for _ in range(2))

    def forward(self, states):
        for layer in self.layers:
            states = layer(states)
        return states


@register_model("my-stack")
def stack():
    return Stack(6, nn.Tanh()), {"states": torch.randn(5, 6)}


def raises_on_hidden_states(model, mesh):
    def refuse(_, args, kwargs):
        if kwargs.get("output_hidden_states"):
            raise NotImplementedError("no hidden states")

    model.register_forward_pre_hook(refuse, with_kwargs=True)
    return splits.bias_twice(model, mesh)


def never_reduced(model, mesh):
    dense = training_faults.plain_shards(model, mesh).bert.encoder.layer[1].output.dense
    dense.forward = lambda states: states @ dense.matrix.T + dense.shift / 2
    return model


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


def wrapped_by_the_split(model, mesh):
    return Wrapper(ordinary.tensor(model, mesh))


def wrapped_model():
    ids = torch.randint(211, (5, 7))
    return Wrapper(ordinary.small()), {"input_ids": ids, "labels": ids.masked_fill(ids < 60, -100)}


class OwnSchedule(BuiltinParallelizer):
    answers_on_every_stage = False
