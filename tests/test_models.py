"""Pairs, tiny models, their inputs, and the profiles made of them."""

import pickle
from collections import Counter

import pytest
import torch
import transformers

from shardparity import PipelinedModel, Plan, UsageError, model_pairs, pipelined_class, register_pipelined
from shardparity.cases.checks import CHECKS, Check
from shardparity.cases.spec import Task
from shardparity.catalog import classes
from shardparity.catalog.build import build
from shardparity.config.call_kinds import TURNS
from shardparity.config.parallelizers import Abilities
from shardparity.config.settings import Settings
from shardparity.inputs.make import make_batch
from shardparity.inputs.text import shard_edges
from shardparity.run.matrix import Matrix, representatives
from shardparity.workers.catalog import CatalogWorker


def tiny(name, seed=0):
    return build(classes.find_class(name), seed).model


def test_the_core_families_are_enumerated():
    specs = classes.core_specs()
    assert len({spec.model_type for spec in specs}) == 51
    assert len({spec.class_name for spec in specs}) == len(specs) == 227


def test_pairs_come_from_the_auto_mappings():
    pairs = dict(model_pairs(["vit", "llama"]))
    assert {transformers.ViTModel, transformers.LlamaForCausalLM} <= pairs.keys()
    assert all(issubclass(twin, plain) and issubclass(twin, PipelinedModel) for plain, twin in pairs.items())
    with pytest.raises(UsageError, match="did you mean 'llama'"):
        list(model_pairs(["lama"]))


def test_a_registered_class_wins(monkeypatch):
    monkeypatch.setattr("shardparity.system.importing._registering_modules", {})

    class Plain(torch.nn.Module): ...

    generated = pipelined_class(Plain)

    @register_pipelined(Plain)
    class Own(PipelinedModel, Plain): ...

    assert pipelined_class(Plain) is Own is not generated
    with pytest.raises(UsageError, match="from_transformers"):
        register_pipelined(Plain)(int)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "Wav2Vec2ForCTC", "BartModel"])
def test_from_transformers_copies_everything_and_shares_nothing(name):
    plain = tiny(name)
    twin = pipelined_class(type(plain)).from_transformers(plain, Plan(pp=2))
    torch.testing.assert_close(twin.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert dict(twin.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    storages = [{each.data_ptr() for each in (*model.parameters(), *model.buffers())} for model in (plain, twin)]
    assert storages[0].isdisjoint(storages[1])
    assert twin.config is not plain.config


def test_a_pipelined_model_saves_as_its_plain_class(tmp_path):
    twin = pipelined_class(transformers.GPT2Model).from_transformers(tiny("GPT2Model"), {"pp": 2})
    twin.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["GPT2Model"]
    assert isinstance(twin, PipelinedModel)


def test_a_pipelined_model_can_be_pickled():
    twin = pipelined_class(transformers.GPT2Model).from_transformers(tiny("GPT2Model"), Plan(pp=2))
    loaded = pickle.loads(pickle.dumps(twin))
    assert (type(loaded), loaded.plan) == (type(twin), twin.plan)
    torch.testing.assert_close(loaded.state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_special_ids_outside_the_vocabulary_are_not_used():
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=99, n_layer=1, n_embd=12))
    assert make_batch(model, classes.find_class("GPT2Model")).inputs["input_ids"].max() == 98


def test_parallelize_without_ranks_says_how_to_get_them():
    twin = pipelined_class(transformers.GPT2Model).from_transformers(tiny("GPT2Model"), Plan(pp=2))
    with pytest.raises(UsageError, match="torchrun --nproc-per-node 2"):
        twin.parallelize()


def test_weights_follow_the_seed_alone():
    first, other = tiny("ViTModel").state_dict(), tiny("ViTModel", seed=1).state_dict()
    torch.manual_seed(123)
    torch.testing.assert_close(tiny("ViTModel").state_dict(), first, atol=0, rtol=0)
    assert not any(torch.equal(first[name], other[name]) for name in first)


def test_neutral_config_values_are_moved():
    assert tiny("BartModel").config.scale_embedding
    assert tiny("GraniteForCausalLM").config.embedding_multiplier != 1
    gemma = tiny("Gemma2ForCausalLM").config
    assert gemma.num_key_value_heads < gemma.num_attention_heads
    assert (gemma.sliding_window, gemma.final_logit_softcapping, len(set(gemma.layer_types))) == (4, 2.0, 2)


@pytest.mark.parametrize("spec", representatives(classes.core_specs(), 1), ids=str)
def test_no_weight_is_neutral_and_the_labels_give_a_loss(spec):
    model = build(spec).model
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            assert not (weight == 0).any(), name
            assert not (weight == 1).all(), name
    batch = make_batch(model, spec)
    with torch.no_grad():
        output = model(**batch.labelled)
    assert not batch.notes
    if batch.labels:
        assert 0 < abs(output.loss) < torch.inf
    else:
        assert spec.task is Task.BASE or "Teacher" in spec.class_name


def test_text_is_awkward():
    spec = classes.find_class("BertForMaskedLM")
    batch = make_batch(build(spec).model, spec)
    ids, mask = batch.inputs["input_ids"], batch.inputs["attention_mask"]
    assert len(ids.unique(dim=0)) == len(mask.sum(1).unique()) == 5
    assert (mask[:, 0] == 0).any()
    assert (mask[:, -1] == 0).any()
    assert batch.inputs["token_type_ids"].unique().tolist() == [0, 1]
    assert {104, 105, 106, 210} <= set(shard_edges(211)) - {0} <= set(ids[mask == 1].tolist())
    assert len((batch.labels["labels"] != -100).sum(1).unique()) > 2


def profile(**settings):
    catalog = CatalogWorker()
    catalog.draws_in_training = lambda spec: spec.model_type in ("bert", "t5")
    catalog.with_experts = lambda specs: [spec for spec in specs if spec.model_type == "mixtral"]
    return Matrix(Settings(**settings), catalog, Abilities(frozenset(), {}, (), {}), dict).for_run().cases


def test_the_quick_profile_has_every_family_and_task():
    cases = profile()
    assert len({case.spec.model_type for case in cases}) == 51
    assert {case.spec.task for case in cases} == {task for task in Task if task.is_core}


def test_the_quick_profile_stays_its_size_as_checks_are_added(monkeypatch):
    in_turn = [case for case in profile() if case.check != "dropout"]
    assert len({(case.check, case.plan) for case in in_turn}) == 3 * (len(CHECKS) - 1)
    monkeypatch.setitem(CHECKS, "another", Check("another"))
    assert len(profile()) == len(in_turn)


def test_the_quick_profile_shares_out_the_calls_of_the_built_in_splits_alone():
    turns = {(case.check, case.plan, case.turn) for case in profile() if case.check not in ("roundtrip", "dropout")}
    assert len(turns) == 5 * 3 * TURNS
    for settings in ({"parallelizer": "mine:split"}, {"profile": "full"}):
        assert {case.turn for case in profile(**settings)} == {None}


def test_the_full_profile_has_every_class_under_each_split():
    cases = profile(profile="full")
    assert len({case.id for case in cases}) == len(cases)
    others = len(classes.specs_outside_the_core())
    assert Counter(str(case.plan) for case in cases if case.check == "forward") == {
        "pp2": 227 + others,
        "tp2": 227 + others,
        "fsdp2": 227 + others,
        "ep2": 1,
        "pp4": 51,
        "unsplit+embedding_slices=3+projection_slices=3": 51,
    }
    assert {spec.class_name for spec in classes.leading_specs()} <= {case.spec.class_name for case in cases}
