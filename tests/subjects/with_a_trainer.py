"""Scripts that train, generate with and save split models. Every rank runs each, and asserts for itself."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from on_each_rank import assert_same
from shardparity import Trainer, UsageError
from shardparity.catalog.determinism import for_training
from shardparity.compat import cache_argument
from trained_apart import split, tiny


def texts(*lengths):
    generator = torch.Generator().manual_seed(0)
    every = (torch.randint(20, 200, (2, length), generator=generator) for length in lengths)
    return [{"input_ids": ids, "labels": ids} for ids in every]


def order_of_work(schedule):
    """What this rank's layers do, as F or B and the layer's number."""
    twin, work = split(for_training(tiny("LlamaForCausalLM")), pp=2, microbatches=4, schedule=schedule), []
    for number, layer in enumerate(twin.model.layers):

        def note(_, args, output, number=number):
            work.append(f"F{number}")
            output.register_hook(lambda _: work.append(f"B{number}"))

        layer.mlp.register_forward_hook(note)
    twin.trainer().backward(texts(4, 5, 6, 7))
    return work


def hooks_and_each_loss():
    plain = for_training(tiny("GPT2LMHeadModel"))
    trainer, events, batches = split(plain, pp=2).trainer(), [], texts(4, 7, 5)
    first = trainer.before_step(lambda own, microbatches: events.append(("before", own.steps, len(microbatches))))
    trainer.after_step(lambda own, step: events.append(("after", own.steps, step.update.skipped)))
    assert trainer.step(batches).losses.microbatches == pytest.approx([plain(**each).loss.item() for each in batches])
    first.remove()
    trainer.step(batches)
    return events


def each_stage_is_given_its_own_keys():
    plain, batches = for_training(tiny("GPT2LMHeadModel")), texts(4, 7)
    trainer = split(plain, pp=2).trainer({"stage_inputs": [["input_ids"], ["labels"]]})
    key = ("input_ids", "labels")[dist.get_rank()]
    losses = trainer.backward([{key: each[key], "text": "not for the model"} for each in batches])
    assert losses.microbatches == pytest.approx([plain(**each).loss.item() for each in batches])


def an_error_in_a_pass_reaches_every_rank(schedule):
    plain, batches = for_training(tiny("GPT2LMHeadModel")), texts(4, 5, 6, 7)
    trainer = split(plain, pp=2, microbatches=4, schedule=schedule).trainer()
    for key in ("input_ids", "labels"):
        with pytest.raises(IndexError):
            trainer.backward([*batches[:2], batches[2] | {key: batches[2][key] + 1000}, batches[3]])
    with pytest.raises(UsageError, match="no loss"):
        trainer.backward([{"input_ids": each["input_ids"]} for each in batches])
    assert trainer.step(batches).update.norm == pytest.approx(Trainer(plain).step(batches).update.norm, rel=1e-4)


def layers_in_this_stages_cache(class_name):
    plain = tiny(class_name)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    actual, expected = (model.generate(texts(5)[0]["input_ids"], **options) for model in (split(plain, pp=2), plain))
    assert_same(actual.sequences, expected.sequences)
    cache = actual[cache_argument(plain)]
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [number for number, layer in enumerate(layers) if layer.keys.untyped_storage().nbytes() > 4]


def kept_by_each_replica(zero):
    """The shares of the weights that have a gradient after a backward pass, and optimizer state after a step."""
    twin = split(for_training(tiny("GPT2LMHeadModel")), dp=2)
    trainer, weights = twin.trainer({"zero": zero}), dict(twin.named_parameters())
    trainer.backward(texts(4 + dist.get_rank(), 6))
    gradients = sum(weight.numel() for weight in weights.values() if weight.grad is not None)
    trainer.update()
    state = sum(weights[name].numel() for name in trainer.optimizer_state)
    return [round(count / twin.num_parameters(), 1) for count in (gradients, state)]


def resumes_exactly_with_dropout(folder, plan):
    settings = {"steps": 5, "save_async": True, "keep_checkpoints": 2}
    models = [split(tiny("GPT2LMHeadModel").train(), **plan) for _ in range(2)]
    first, second = (model.trainer(settings) for model in models)
    for _ in range(3):
        first.step(texts(4, 6))
        first.save(folder)
    wanted = first.step(texts(5, 3))
    first.wait()
    second.load(folder)
    assert second.step(texts(5, 3)) == wanted
    torch.testing.assert_close(*(model.deparallelize().state_dict() for model in models), atol=0, rtol=0)
    return sorted(path.name for path in Path(folder).iterdir())


def saves_while_split(class_name, folder, plan):
    plain = tiny(class_name)
    split(plain, **plan).save_pretrained(folder)
    loaded = type(plain).from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), atol=0, rtol=0)
    return loaded.config.architectures


def saves_a_checkpoint(folder, plan):
    return split(tiny("GPT2LMHeadModel"), **plan).trainer().save(folder)


def bad_folders_are_refused(folder):
    trainer = split(tiny("GPT2LMHeadModel"), tp=2).trainer()
    with pytest.raises(UsageError, match="holds no checkpoint"):
        trainer.load(folder)
    saved = trainer.save(folder)
    assert trainer.save(folder) == saved
    with pytest.raises(UsageError, match="cannot write"):
        trainer.save(saved / "progress.json")
    with pytest.raises(UsageError, match="is a file"):
        trainer.save_pretrained(saved / "progress.json")
    with pytest.raises(UsageError, match="from another run"):
        trainer.model.trainer().save(folder)
    with pytest.raises(UsageError, match="state of adamw"):
        trainer.model.trainer({"optimizer": "sgd"}).load(folder)
    for changes in ({"n_positions": 32}, {"n_layer": 2}):
        with pytest.raises(UsageError, match="and this model differ in"):
            split(tiny("GPT2LMHeadModel", **changes), tp=2).trainer().load(folder)
    dist.barrier()
    (saved / "shards" / f"rank-{dist.get_rank()}-of-2.safetensors").write_bytes(b"cut short")
    dist.barrier()
    with pytest.raises(UsageError, match="is damaged"):
        trainer.load(folder)


def a_trainer_that_would_not_train_is_refused():
    twin = split(tiny("GPT2LMHeadModel"), pp=2)
    with pytest.raises(UsageError, match=r"model\.trainer"):
        Trainer(twin)
    trainer = twin.trainer({"steps": 1})
    trainer.step(texts(4))
    with pytest.raises(UsageError, match="decayed to zero"):
        trainer.step(texts(4))
    twin.deparallelize()
    with pytest.raises(UsageError, match="make a new one"):
        trainer.step(texts(4))


def a_background_save_completes_by_itself(folder):
    trainer = split(tiny("GPT2LMHeadModel"), tp=2).trainer({"save_async": True})
    marker, deadline = trainer.save(folder) / "progress.json", time.monotonic() + 60
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    is_complete = marker.exists()
    trainer.wait()
    return is_complete


def a_new_tokens_row_is_the_first_ranks(plan):
    plain = tiny("GPT2LMHeadModel", vocab_size=5000)
    wanted = plain.lm_head.weight.detach().clone()
    plain.lm_head.weight.data[-1, 5] += dist.get_rank()
    torch.testing.assert_close(split(plain, **plan).deparallelize().lm_head.weight, wanted, atol=0, rtol=0)
