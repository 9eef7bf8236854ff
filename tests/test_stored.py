"""What a release wrote opens whole. `stored/0.1.0` was written by commit 6353190, and is never written again."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from shardparity import Plan, Trainer, pipelined_class
from shardparity.config.loading import load_settings
from shardparity.reporting.history import History
from shardparity.results.expectations import Expectations
from shardparity.results.run_file import Run

STORED = Path(__file__).parent / "stored" / "0.1.0"


def holds(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("name", ["run.json", "merged.json", "shard-1.json"])
def test_a_run_file_loses_no_field(name):
    assert holds(json.loads(Run.read(STORED / name).as_bytes()), json.loads((STORED / name).read_text()))


def test_shards_merge_as_they_did(shardparity, folder):
    assert shardparity("merge", STORED / "shard-1.json", STORED / "shard-2.json", "--out", "m.json").status == 0
    assert holds(json.loads((folder / "m.json").read_text()), json.loads((STORED / "merged.json").read_text()))


def test_a_history_is_read_and_its_report_replaced(shardparity, folder, made_up_run):
    shutil.copytree(STORED / "history", folder / "history")
    shutil.copy(STORED / "report.md", folder)
    stored = History("history").latest(30, "rack-a")
    assert not stored.complaints
    assert [run.results for run in stored.runs] == [
        Run.read(STORED / name).results for name in ("run.json", "merged.json")
    ]

    tonight = Run.read(made_up_run(1, {"a": {}}, hardware="rack-a"))
    tonight.started = tonight.started.replace(year=2099)
    tonight.save(complete=True)
    night = shardparity("nightly", "--from", tonight.path, "--history", "history", "--report", "report.md", "--keep", 1)
    assert ("pruned: 2 older" in night.out, night.err) == (True, "")
    assert "2 vanished, 2 last seen failing, 1 added" in (folder / "report.md").read_text()


def test_expectations_still_name_their_failures():
    known, run = Expectations.load(str(STORED / "known.toml")), Run.read(STORED / "run.json")
    judged = [known.judge(result, run.environment) for result in run.results]
    assert [(each.expected, each.expectation) for each in judged] == [(True, "each rank adds the whole bias")] * 2


def test_a_config_gives_the_same_settings():
    settings = load_settings({"config": str(STORED / "shardparity.toml")})
    assert settings.model_dump(mode="json", exclude_unset=True) == json.loads((STORED / "settings.json").read_text())


def test_a_checkpoint_takes_the_step_that_it_would_have_taken():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    trainer = Trainer(model, loss=lambda output, _: (output**3).mean())
    trainer.load(STORED / "checkpoint")
    assert (trainer.steps, int(model[1].num_batches_tracked)) == (1, 1)
    assert trainer.step([{"input": torch.arange(8.0).view(4, 2) ** 2}]).losses.mean == pytest.approx(
        0.2732945, rel=1e-4
    )
    assert model[0].weight[2].tolist() == pytest.approx([-0.2140654, 0.00679398], rel=1e-4)


def test_a_pickled_pipelined_model_has_its_class_its_plan_and_its_outputs():
    model = pickle.loads((STORED / "pipelined.pickle").read_bytes())
    assert type(model) is pipelined_class(transformers.GPT2LMHeadModel)
    assert model.plan == Plan(pp=2, microbatches=3, layers_per_stage=[1, -1])
    logits = model(input_ids=torch.arange(6)[None]).logits
    assert logits[0, -1, :3].tolist() == pytest.approx([0.0447255, 0.0382628, 0.0457530], rel=1e-4)
