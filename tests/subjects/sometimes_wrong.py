"""Splits that are right for the usual call, and wrong for one that users make too. Each has a right twin."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def blocks(model):
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) > 1)


def right(model, mesh, **sharding):
    if mesh.mesh_dim_names == ("fsdp",):
        for block in blocks(model):
            fully_shard(block, mesh=mesh, **sharding)
        return fully_shard(model, mesh=mesh, **sharding)
    columns = ("mlp.gate_proj", "mlp.up_proj", "intermediate.dense")
    styles = dict.fromkeys(columns, ColwiseParallel) | dict.fromkeys(("mlp.down_proj", "output.dense"), RowwiseParallel)
    for block in blocks(model):
        own = dict(block.named_modules())
        parallelize_module(block, mesh, {name: style() for name, style in styles.items() if name in own})
    return model


def rewriting(change):
    """A split whose wrapper rewrites the model's keyword arguments."""

    def split(model, mesh):
        model.register_forward_pre_hook(lambda _, args, given: (args, change(dict(given))), with_kwargs=True)
        return right(model, mesh)

    return split


def without(name):
    return rewriting(lambda given: {key: value for key, value in given.items() if key != name})


count_not_passed_on = without("num_items_in_batch")
patches_not_passed_on = without("pixel_values")
feature_layer_not_passed_on = without("vision_feature_layer")


@rewriting
def mask_made_from_the_pad_id(given):
    if "input_ids" in given and "attention_mask" not in given:
        given["attention_mask"] = (given["input_ids"] != 0).long()
    return given


@rewriting
def embeddings_summed_again(given):
    return given | ({"inputs_embeds": 2 * given["inputs_embeds"]} if given.get("inputs_embeds") is not None else {})


@rewriting
def one_position_for_a_chunk(given):
    cache = given.get("cache") or given.get("past_key_values")
    if cache is not None and (filled := cache.get_seq_length()) and "input_ids" in given:
        given["position_ids"] = given["input_ids"] * 0 + filled
    return given


@rewriting
def labels_shifted_in_place(given):
    if "labels" in given:
        labels, given["labels"] = given["labels"], given["labels"].clone()
        labels.copy_(labels.roll(-1, 1))
    return given


@rewriting
def refuses_one_row(given):
    if "input_ids" in given and len(given["input_ids"]) == 1:
        raise ValueError("each rank needs a row")
    return given


def refuses_padding(model, mesh, sides):
    def inspect(_, __, given):
        masks = [each for name, each in given.items() if name.endswith("attention_mask") and each is not None]
        for side in sides.split("+"):
            if any(mask.ndim == 2 and not mask[:, 0 if side == "left" else -1].all() for mask in masks):
                raise ValueError(f"a row is padded on the {side}")

    fully_shard(model, mesh=mesh).register_forward_pre_hook(inspect, with_kwargs=True)
    if model.can_generate():
        register_fsdp_forward_method(model, "generate")
    return model


def wrong_and_refuses_one_row(model, mesh):
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: 1.1 * output)
    return refuses_one_row(model, mesh)


@rewriting
def no_states_in_training(given):
    return given | ({"output_hidden_states": False} if torch.is_grad_enabled() else {})


@rewriting
def embeddings_detached(given):
    return given | {name: given[name].detach() for name in given.keys() & {"inputs_embeds"}}


@rewriting
def one_picture_a_row(given):
    if given.keys() >= {"input_ids", "pixel_values"}:
        count = len(given["pixel_values"]) // len(given["input_ids"])
        given["pixel_values"] = given["pixel_values"][::count].repeat_interleave(count, 0)
    return given


def one_buffer_for_activations(model, mesh):
    """The next call writes over what the backward pass of this one will read."""
    kept = {}

    def hook(_, args):
        buffer = kept.setdefault(args[0].shape, torch.empty_like(args[0]))
        buffer.data.copy_(args[0])
        return _Through.apply(args[0], buffer)

    model.lm_head.register_forward_pre_hook(hook)
    return right(model, mesh)


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(_, __, buffer):
        return buffer.data

    @staticmethod
    def backward(_, gradient):
        return gradient, None


def head_copied_for_inference(model, mesh):
    head, kept = model.lm_head, []

    def forward(states):
        kept[:] = kept or ([] if head.training else [head.weight.detach().clone()])
        return nn.functional.linear(states, head.weight if head.training else kept[0], head.bias)

    head.forward = forward
    return right(model, mesh)


def penalty_not_passed_on(model, mesh):
    own = model.generate

    def generate(repetition_penalty=None, **given):
        torch.manual_seed(0)
        return own(**given)

    model.generate = generate
    return right(model, mesh)


def angles_under_autocast(model, mesh):
    rotary = model.model.rotary_emb

    def forward(states, position_ids):
        angles = (position_ids[..., None].float() @ rotary.inv_freq[None]).float().repeat(1, 1, 2)
        return angles.cos().to(states.dtype), angles.sin().to(states.dtype)

    rotary.forward = forward
    return right(model, mesh)


def sees_the_future(model, mesh):
    for block in blocks(model):
        block.self_attn.is_causal = False
    return right(model, mesh)


def lone_row_not_summed(model, mesh):
    blocks(model)[0].mlp.register_forward_hook(lambda _, __, states: states / 2 if len(states) == 1 else states)
    return right(model, mesh)


def positions_wrap(model, mesh, at):
    rotary = model.model.rotary_emb
    rotary.forward = lambda states, position_ids, own=rotary.forward: own(states, position_ids % at)
    return right(model, mesh)


def last_chunk_of_the_loss_lost(model, mesh):
    """Only in the backward pass, and only past the first thousand tokens."""

    def hook(_, __, logits):
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient * (torch.arange(gradient.shape[1]) < 1024)[:, None])

    model.lm_head.register_forward_hook(hook)
    return right(model, mesh)


def one_layer_learns_nothing(model, mesh):
    model = right(model, mesh)
    for weight in blocks(model)[2].parameters():
        if weight.requires_grad:
            weight.register_hook(torch.zeros_like)
    return model


def attention_left_frozen(model, mesh):
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and not name.endswith("q_proj.weight"))
    return right(model, mesh)


def queries_cut_by_the_hidden_size(model, mesh, is_wrong=True):
    query = blocks(model)[0].self_attn.q_proj
    width = query.in_features if is_wrong else query.out_features

    def interleave(_, __, whole):
        pieces = [part.split(width // 2, -1) for part in whole.chunk(2, -1)]
        return torch.cat([piece for alike in zip(*pieces, strict=True) for piece in alike], -1)

    query.register_forward_hook(interleave)
    return right(model, mesh)


def frequencies_rounded(model, mesh, is_wrong=True):
    if is_wrong:
        model.model.rotary_emb.to(torch.bfloat16)
    return right(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def weight_kept_until_backward(model, mesh):
    """The gathered weight is freed by the backward pass alone, so it outlives a load that follows an evaluation."""
    linear, kept = blocks(model)[0].mlp.up_proj, []

    def forward(states):
        kept[:] = kept or [linear.weight.detach().clone()]
        output = nn.functional.linear(states, kept[0] + (linear.weight - linear.weight.detach()), linear.bias)
        if output.requires_grad:
            output.register_hook(lambda _: kept.clear())
        return output

    linear.forward = forward
    return right(model, mesh)


def recomputing(model, mesh):
    model.gradient_checkpointing_enable()
    return right(model, mesh)


def generation_config_reset(model, mesh):
    model.generation_config.max_new_tokens = 4
    return right(model, mesh)


def statistics_never_kept(model, mesh):
    next(each for each in model.modules() if isinstance(each, nn.BatchNorm2d)).momentum = 0.5
    return fully_shard(model, mesh=mesh)


def whole_model_sharded(model, mesh):
    return fully_shard(model, mesh=mesh)


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter whose second factor starts at zero."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 12).requires_grad_(False)
        self.down, self.up, self.scale = nn.Linear(8, 4, bias=False), nn.Linear(4, 12, bias=False), 2.0
        nn.init.zeros_(self.up.weight)

    def forward(self, states):
        return self.base(states) + self.scale * self.up(self.down(states))


def adapted():
    return Adapted(), {"states": torch.randn(5, 3, 8)}


def adapter_split(model, mesh, fault=""):
    gathering = ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
    parallelize_module(model, mesh, {"base": gathering, "up": gathering})
    model.scale /= 2 if fault == "scale" else 1
    if fault == "sum":
        model.down.weight.register_hook(lambda gradient: gradient / mesh.size())
    return model
