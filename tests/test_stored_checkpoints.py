"""The trainer's checkpoints as files: other readers, damage."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed import checkpoint as dcp

import with_a_trainer
from shardparity import Trainer, UsageError
from trained_apart import tiny

BATCH = [{"input": torch.arange(8.0).view(4, 2) ** 2}]


def trainer_of(model):
    return Trainer(model, loss=lambda output, _: (output**3).mean())


def small():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


class LeavesAMark:
    def __reduce__(self):
        return Path("mark").touch, ()


def test_a_checkpoint_that_says_schema_1_is_refused_and_not_unpickled(folder):
    place = trainer_of(small()).save(folder / "run")
    progress = place / "progress.json"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"schema": 1}))
    (place / "shards" / ".metadata").write_bytes(pickle.dumps(LeavesAMark()))
    with pytest.raises(UsageError, match="schema 1, whose files are pickles"):
        trainer_of(small()).load(place)
    assert not (folder / "mark").exists()


def test_a_checkpoint_loads_with_nothing_unpickled(tmp_path, monkeypatch):
    first, second = trainer_of(small()), trainer_of(small())
    first.step(BATCH)
    first.save(tmp_path)
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.delattr(module, name)
    second.load(tmp_path)
    assert second.step(BATCH) == first.step(BATCH)


@pytest.mark.parametrize("in_background", [False, True])
def test_tied_strided_empty_and_scalar_tensors_come_back(tmp_path, in_background):
    def odd():
        model = nn.Linear(2, 3)
        model.weight = nn.Parameter(torch.randn(2, 3).t())
        model.scalar, model.nothing = nn.Parameter(torch.randn(())), nn.Parameter(torch.zeros(0, 2))
        model.register_buffer("flags", torch.rand(9) > 0.5)
        model.register_buffer("tied", model.flags)
        model.register_buffer("part", torch.randn(8).bfloat16()[2:5])
        return model

    saved, loaded = odd(), odd()
    trainer = Trainer(saved, training={"save_async": in_background})
    trainer.save(tmp_path)
    trainer.wait()
    Trainer(loaded).load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("plan", [{"tp": 2}, {"fsdp": 2}, {"pp": 2}], ids=str)
def test_torchs_own_reader_gets_whole_weights_from_the_shards(on_ranks, tmp_path, plan):
    place, _ = on_ranks(2, with_a_trainer.saves_a_checkpoint, tmp_path, plan)
    wanted = {f"weight/{name}": weight.detach() for name, weight in tiny("GPT2LMHeadModel").named_parameters()}
    loaded = {name: torch.zeros_like(weight) for name, weight in wanted.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(place / "shards")))
    torch.testing.assert_close(loaded, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("damage", ["gone", "halved", "of another model", "of another save"])
def test_a_damaged_file_of_shards_is_refused(on_ranks, tmp_path, damage, rank):
    place, _ = on_ranks(2, with_a_trainer.saves_a_checkpoint, tmp_path / "run", {"fsdp": 2})
    file = place / "shards" / f"rank-{rank}-of-2.safetensors"
    if damage == "gone":
        file.unlink()
    elif damage == "halved":
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    elif damage == "of another save":
        other, _ = on_ranks(2, with_a_trainer.saves_a_checkpoint, tmp_path / "other", {"fsdp": 2})
        (other / "shards" / file.name).replace(file)
    else:
        (trainer_of(small()).save(tmp_path / "other") / "shards" / "rank-0-of-1.safetensors").replace(file)
    with pytest.raises(UsageError, match=f"is damaged: {file.name} "):
        Trainer(tiny("GPT2LMHeadModel")).load(place)


def test_other_files_among_the_shards_are_left_alone(tmp_path):
    first, second = trainer_of(small()), trainer_of(small())
    first.step(BATCH)
    shards = first.save(tmp_path) / "shards"
    (shards / "._rank-0-of-1.safetensors").write_bytes(b"\0\5\26\7 Mac OS X")
    save_file({"stray": torch.ones(2)}, shards / "model.safetensors")
    second.load(tmp_path)
    assert second.step(BATCH) == first.step(BATCH)


@pytest.mark.parametrize("field", ["steps", "clean_steps", "loss_scale", "optimizer"])
def test_a_damaged_progress_file_is_refused_before_the_model_changes(tmp_path, field):
    file = trainer_of(small()).save(tmp_path) / "progress.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {field: None}))
    before = (model := small())[0].weight.clone()
    with pytest.raises(UsageError, match=f"no valid '{field}'"):
        trainer_of(model).load(tmp_path)
    assert torch.equal(model[0].weight, before)


def test_a_buffer_of_another_shape_is_refused(tmp_path):
    def with_buffer(size):
        (model := nn.Linear(2, 2)).register_buffer("seen", torch.zeros(size))
        return Trainer(model)

    with_buffer(3).save(tmp_path)
    with pytest.raises(UsageError, match=r"buffer/seen in the shape \[3\], not \[4\]"):
        with_buffer(4).load(tmp_path)


def test_replicas_write_each_weight_once_and_share_the_work(on_ranks, tmp_path):
    place, _ = on_ranks(2, with_a_trainer.saves_a_checkpoint, tmp_path, {"dp": 2})
    first, second = (load_file(file) for file in (place / "shards").iterdir())
    assert sorted([*first, *second]) == sorted(
        f"weight/{name}" for name, _ in tiny("GPT2LMHeadModel").named_parameters()
    )
    assert 0.8 < sum(map(torch.numel, first.values())) / sum(map(torch.numel, second.values())) < 1.25
