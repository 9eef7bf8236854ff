"""Right and subtly wrong ways to train, as people write them. The right ones build on the files of examples/."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import shardparity

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import context_parallel
import own_optimizer
import own_schedule
import plain_module

zigzag, balance, with_zero = context_parallel.split, own_optimizer.balance, own_optimizer.optimizer
tagger, mixture, replicated = plain_module.build, own_optimizer.build, own_optimizer.split


def positions_in_plain_order(model, mesh):
    return zigzag(model, mesh, zigzag_positions=False)


positions_in_plain_order.length_multiple = 4


def any_length(model, mesh):
    return zigzag(model, mesh)


def asserts_an_even_length(model, mesh):
    def check(_, args, output):
        assert output.size(1) % 2 == 0

    model.get_input_embeddings().register_forward_hook(check)
    return model


def asserts_a_bias(model, mesh):
    assert model.lm_head.bias is not None
    return model


def splits_nothing(model, mesh):
    return model


def without_a_cache(model, mesh):
    fully_shard(model, mesh=mesh)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"use_cache": False}), with_kwargs=True)
    return model


def in_bfloat16(model, mesh):
    return fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


class ByToken(nn.Module):
    """No token sees another, so any part of a sequence can be run alone."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh())


def by_token():
    return ByToken(), plain_module.inputs, plain_module.loss


def in_parts(model, mesh, swapped=False, summed=False, striped=False):
    """The parts are of unequal lengths where the ranks do not divide the whole."""
    group = mesh.get_group("cp")
    own = group.rank() ^ swapped
    model.register_forward_pre_hook(lambda _, args: args[0][:, own::2] if striped else args[0].tensor_split(2, 1)[own])

    def reduce(gradient):
        dist.all_reduce(gradient := gradient / (1 if summed else 2), group=group)
        return gradient

    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.register_hook(reduce)
    return model


def summed_as_stated(model, mesh):
    return in_parts(model, mesh, summed=True)


summed_as_stated.sums_gradients = True


class WithALoss(plain_module.Tagger):
    """It returns its loss in a tuple, and has a table that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.empty(plain_module.VOCABULARY), persistent=False)
        self.init_weights()

    def init_weights(self):
        self.scales.copy_(torch.linspace(0.5, 1.5, len(self.scales)))

    def forward(self, tokens, tags=None):
        logits = super().forward(tokens) * self.scales
        return logits, None if tags is None else plain_module.loss(logits, tags)


def by_position():
    return WithALoss(), plain_module.inputs(6, 9)


def by_name():
    return WithALoss(), dict(zip(("tokens", "tags"), plain_module.inputs(6, 9), strict=True))


def on_meta():
    with torch.device("meta"):
        model = WithALoss()
    return model, plain_module.inputs(6, 9)


def never_initialized():
    with torch.device("meta"):
        model = ByToken()
        model.gain = nn.Parameter(torch.ones(3))
    return model, plain_module.inputs(6, 9)[:1]


def by_blocks(model, mesh):
    return plain_module.split(model, mesh)


def positional_only(model, mesh):
    model.register_forward_pre_hook(lambda _, args: (args[0], *args[1:]))
    return by_blocks(model, mesh)


def loss_of_one_rank(model, mesh):
    model.register_forward_hook(lambda _, __, output: (output[0], output[1] / 2))
    return by_blocks(model, mesh)


def through_meta(model, mesh, initialized=True):
    with torch.device("meta"):
        twin = WithALoss()
    by_blocks(twin, mesh).to_empty(device=mesh.device_type)
    twin.init_weights() if initialized else twin.scales.fill_(1)
    set_model_state_dict(twin, model.state_dict(), options=StateDictOptions(full_state_dict=True))
    return twin.train(model.training)


def wrong_for_one_token(model, mesh):
    model.register_forward_hook(lambda _, args, logits: logits * 2 if args[0].shape[1] == 1 else logits)
    return by_blocks(model, mesh)


def muon_on_shards(model):
    """It makes each rank's part of a matrix orthogonal by itself."""
    matrices = [each for each in model.blocks.parameters() if each.ndim == 2 and each.requires_grad]
    parts = [getattr(each, "_local_tensor", each).detach() for each in matrices]

    def hand_over(*_):
        for part, matrix in zip(parts, matrices, strict=True):
            part.grad = getattr(matrix.grad, "_local_tensor", matrix.grad)

    optimizer = torch.optim.Muon(parts, 0.01)
    optimizer.register_step_pre_hook(hand_over)
    return optimizer


def balance_by_own_counts(model):
    balance(model, None)


def groups_by_name(model):
    """Under DDP the names have a prefix, so the experts get the other group's rate."""
    groups = (
        [each for name, each in model.named_parameters() if name.startswith("experts") == is_in] for is_in in (1, 0)
    )
    return torch.optim.AdamW([{"params": own, "lr": rate} for own, rate in zip(groups, (3e-3, 1e-3), strict=True)])


def factored(model):
    return torch.optim.Adafactor(model.parameters())


def no_optimizer(model):
    return None


pipeline = own_schedule.pipeline


def with_dropout_and_statistics():
    model, inputs, loss = tagger()
    for block in model.blocks.values():
        block.down = nn.Sequential(nn.Dropout(0.1), nn.Flatten(0, 1), nn.BatchNorm1d(40), block.down)
        block.down.register_forward_hook(_in_rows_again)
    return model, inputs, loss


def _in_rows_again(_, args, output):
    return output.unflatten(0, args[0].shape[:2])


def _divided_twice(module, mesh, count, loss_fn):
    return own_schedule.schedule(module, mesh, count, lambda *given: loss_fn(*given) / count)


divided_twice = shardparity.Scheduled(own_schedule.cut, _divided_twice)


class _Stage(nn.Module):
    """It wraps its layers, so that no weight has its old name, and needs rows that two micro-batches divide."""

    def __init__(self, model, mesh):
        super().__init__()
        self.layers, self.group = own_schedule.cut(model, mesh), mesh.get_group("pp")

    def schedule(self, count, loss_fn=None, **options):
        stage = PipelineStage(self.layers, self.group.rank(), 2, torch.device("cpu"), group=self.group)
        return ScheduleGPipe(stage, count, loss_fn, **options)

    def forward(self, tokens):
        return self.schedule(2).eval(tokens)


class ByHand:
    scale_grads = False

    def parallelize(self, model, context):
        return _Stage(model, context.mesh)

    def trainer(self, model, context, **settings):
        def run(microbatches, objective):
            count = len(microbatches)
            schedule = model.schedule(
                count, lambda output, at: objective(int(at), output), scale_grads=self.scale_grads
            )
            schedule.step(torch.cat([each["tokens"] for each in microbatches]), target=torch.arange(count))

        return shardparity.Trainer(model, context, schedule=run, **settings)


class ByHandDividedTwice(ByHand):
    scale_grads = True


def fabric_style(model, mesh):
    if mesh["data_parallel"].size() > 1:
        return fully_shard(model, mesh=mesh["data_parallel"])
    return by_blocks(model, {"tp": mesh["tensor_parallel"]})


def raises(model, mesh):
    raise ValueError(f"rank {dist.get_rank()} has no plan")
