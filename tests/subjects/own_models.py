"""Models as `module:function` gives them."""

import torch
from torch import nn
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel


def mlp():
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*blocks), {"input": torch.randn(5, 16)}


def untrained_bert():
    config = BertConfig(vocab_size=99, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    return BertModel(config), {"input_ids": torch.randint(99, (2, 6))}


def mostly_vocabulary():
    return GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=1000)), {
        "input_ids": torch.ones(2, 3).long()
    }


def sequence_first():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), {"src": torch.randn(6, 4, 16)}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 64), nn.Linear(64, 3)

    def forward(self, rows):
        states = self.body(rows)
        return {"states": states, "size": states.abs().mean().item(), "scores": self.head(states).cpu().numpy()}


def scorer():
    return Scorer(), {"rows": torch.randn(5, 64)}


def growing():
    model, inputs = mlp()
    model.register_forward_pre_hook(lambda module, _: module.register_parameter("late", nn.Parameter(torch.ones(2))))
    return model, inputs


def wrong_inputs():
    return mlp()[0], {"input": torch.randn(5, 3)}


def all_zeros():
    model, inputs = mlp()
    model[-1].register_forward_hook(lambda _, __, output: output * 0)
    return model, inputs


def no_inputs():
    return mlp()[0]


def _times_zero(_, __, features):
    return features * 0


def blind_to_images():
    from shardparity.catalog.build import build
    from shardparity.catalog.classes import find_class

    model = build(find_class("LlavaForConditionalGeneration")).model
    model.model.multi_modal_projector.register_forward_hook(_times_zero)
    return model


class _NeverCopied(nn.Sequential):
    def __deepcopy__(self, memo):
        raise KeyError("the harness copies its models")


def fond_of_its_placeholder():
    from shardparity.catalog.build import build
    from shardparity.catalog.classes import find_class

    model = build(find_class("LlavaForConditionalGeneration")).model
    bias = torch.rand(model.lm_head.out_features)
    bias[model.config.image_token_id] = 30
    model.lm_head.bias = nn.Parameter(bias)
    return model


def never_copied():
    model, inputs = mlp()
    return _NeverCopied(*model), inputs
