"""The built-in tensor parallelism, on real ranks."""

import pytest
import torch

import on_split_models
import trained_apart
from shardparity import Policy, UsageError, available_policies, policies_for
from shardparity.catalog.build import skeleton
from shardparity.catalog.classes import core_specs, find_class
from shardparity.parallelizers.builtin.listing import coverage_of
from shardparity.run.matrix import representatives

ONE_A_FAMILY = [spec.class_name for spec in representatives(core_specs(), 1, heads_first=True)]
# ALiBi in two layouts, experts, norms and an activation with weights between column and row, and a gathering plan.
BEYOND_THE_CORE = [f"{name}ForCausalLM" for name in ("Llama", "Bloom", "Mpt", "Mixtral", "Qwen3", "Apertus", "Phi3")]


@pytest.mark.parametrize("class_name", ONE_A_FAMILY + BEYOND_THE_CORE)
def test_outputs_and_gradients_agree_with_half_the_block_weights_a_rank(on_ranks, class_name):
    assert max(on_ranks(2, trained_apart.one_step, class_name, {"tp": 2})) <= 0.6


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("ConvBertForMaskedLM", {"num_groups": 2}),
        ("DebertaForMaskedLM", {"legacy": False}),
        ("DebertaV2ForMaskedLM", {"legacy": False, "share_att_key": True}),
        ("FunnelForMaskedLM", {"attention_type": "factorized"}),
        ("LlamaForCausalLM", {"num_key_value_heads": 1}),
        ("LlamaForCausalLM", {"num_key_value_heads": 1, "attention": "sdpa"}),
        ("T5ForConditionalGeneration", {"attention": "sdpa"}),
        ("WhisperForConditionalGeneration", {"attention": "sdpa"}),
    ],
)
def test_other_configurations(on_ranks, class_name, changes):
    assert max(on_ranks(2, trained_apart.one_step, class_name, {"tp": 2}, changes)) <= 0.6


@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "ConvBertModel", "MixtralForCausalLM"])
def test_fused_weights_are_dtensors_that_gather_in_their_own_order(on_ranks, class_name):
    whole, _ = on_ranks(2, on_split_models.weights_gather_in_their_own_order, class_name, {"tp": 2})
    assert not [name for name in whole if name.endswith(("c_attn.weight", "dense.weight", "gate_up_proj"))]


def test_the_vocabulary_is_split_without_padding(on_ranks):
    assert on_ranks(4, on_split_models.rows_of_the_vocabulary) == [53, 53, 53, 52]


@pytest.mark.parametrize(
    "class_name",
    [
        "GPT2LMHeadModel",
        "BertForMaskedLM",
        "BartForConditionalGeneration",
        "ProphetNetForCausalLM",
        "Gemma2ForCausalLM",
    ],
)
def test_the_loss_is_computed_on_each_ranks_part_of_the_vocabulary(on_ranks, class_name):
    assert on_ranks(2, on_split_models.widths_that_the_loss_works_on, class_name) == [[106], [105]]


@pytest.mark.parametrize(
    "script",
    [on_split_models.split_logits_act_as_whole_ones, on_split_models.bigbird_changes_its_attention_while_split],
)
def test_script_holds_on_both_ranks(on_ranks, script):
    assert on_ranks(2, script) == [None, None]


@pytest.mark.parametrize("script", [on_split_models.ranks_seeded_apart_act_as_one, on_split_models.reformers_dropout])
def test_ranks_seeded_apart_act_as_one(on_ranks, script):
    torch.testing.assert_close(*on_ranks(2, script), atol=0, rtol=0)


@pytest.mark.parametrize(("model", "degree"), [("ConvBertModel", 4), ("ReformerModel", 3), ("LlamaForCausalLM", 3)])
def test_tiny_configs_grow_to_fit_the_plan(shardparity, model, degree):
    assert shardparity("check", model, "--tp", degree, "--checks", "forward,roundtrip").outcomes == ["pass", "pass"]


def test_fewer_key_value_heads_than_ranks(shardparity, save_tiny):
    folder = save_tiny("LlamaForCausalLM", num_attention_heads=4, num_key_value_heads=2)
    assert shardparity("check", folder, "--tp", 4, "--checks", "forward,roundtrip").outcomes == ["pass", "pass"]


def test_a_checkpoint_that_the_plan_cannot_divide_is_unsupported(shardparity, save_tiny):
    finished = shardparity("check", save_tiny("GPT2LMHeadModel"), "--tp", 3, "--checks", "forward")
    assert finished.result["outcome"] == "unsupported"
    assert finished.result["message"] == "tp 3 does not divide the 4 heads of transformer.h.0.attn; tp 2, 4 would work"


def test_every_core_class_has_its_attention_and_mlp_split():
    reasons = set()
    for spec in core_specs():
        coverage = coverage_of(skeleton(spec))
        assert coverage.share <= 0.6, spec
        reasons |= {(spec.model_type, reason) for reason in coverage.whole}
    assert reasons == {("convbert", "every head reads all its channels")}


def test_what_cannot_be_split_stays_whole_and_list_says_why(shardparity, folder):
    trained_apart.tiny("DebertaModel", talking_head=True).save_pretrained(folder / "talking")
    listed = shardparity("list", "talking").out
    assert "since its heads are mixed with each other: encoder.layer.*.attention" in listed
    assert "tp sizes: 2, 4, 5, 8, 10, 16, 20, 40, 80" in listed
    result = shardparity("check", "talking", "--tp", 2, "--checks", "forward").result
    assert result["outcome"] == "pass"
    assert any("its heads are mixed" in note for note in result["notes"])


def test_a_norm_across_the_split_features_keeps_its_block_whole():
    model = skeleton(find_class("BartModel"))
    model.encoder.layers[0].ffn_layernorm = torch.nn.LayerNorm(80)
    found = policies_for(model)
    assert "encoder.layers.0" not in found
    assert [policy.name for policy in found["encoder.layers.1"]] == ["bart-mlp"]


def test_a_models_own_plan_comes_before_the_built_in_policies():
    found = policies_for(skeleton(find_class("MixtralForCausalLM")))
    assert [policy.name for policy in found["model.layers.0.self_attn"]] == ["tp_plan"]
    assert [policy.name for policy in found["model.layers.0.mlp.experts"]] == ["experts"]


def test_policy_names_are_distinct():
    names = [policy.name for policy in available_policies()]
    assert len(names) == len(set(names))


def test_a_registered_policy_splits_a_users_own_model(shardparity):
    finished = shardparity(
        "check", "own_policy:build", "--tp", 2, "--imports", "own_policy", "--checks", "forward,roundtrip"
    )
    assert finished.outcomes == ["pass", "pass"]
    assert shardparity("list", "--policies", "--imports", "own_policy").out.startswith("mixer\n  column: project\n")


def test_a_policy_that_does_not_fit_its_class_is_refused(shardparity):
    finished = shardparity(
        "check", "GPT2Model", "--tp", 2, "--imports", "wrong_policy", "--checks", "forward,roundtrip"
    )
    assert finished.status == 2
    assert "'typo' does not fit h.0.mlp: it has no layer c_fcc" in finished.err


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({}, "splits nothing"),
        ({"column": "a", "row": "b", "heads": 4}, "heads of the policy 'mine' cannot be 4"),
        ({"column": "a"}, "both column and row"),
        ({"column": "a", "row": "a"}, "two roles"),
        ({"column": "a", "row": "b", "fused": {"c": 3}}, "does not split it"),
    ],
)
def test_a_policy_that_cannot_be_right_is_refused(declared, words):
    with pytest.raises(UsageError, match=words):
        Policy(name="mine", **declared)


def test_only_attentions_and_caches_may_be_a_ranks_own_part(shardparity):
    words = ("--tp", 2, "--parallelizer", "splits:half_the_channels_of_each_state")
    assert shardparity("check", "ConvNextForImageClassification", *words, "--checks", "forward").outcomes == [
        "mismatch"
    ]


def test_a_registered_policy_that_fits_nothing_is_noted(shardparity):
    result = shardparity("check", "GPT2Model", "--tp", 2, "--imports", "own_policy", "--checks", "forward").result
    assert "registered policies that fit nothing here: mixer" in result["notes"]


def test_a_mask_with_as_many_keys_as_heads_stays_whole(shardparity):
    skipped = "long,one-row,load"
    run = shardparity("check", "XLNetModel", "--tp", 2, "--checks", "forward", "--skip-calls", skipped)
    assert (run.outcomes, any("4 tokens, padded" in call for call in run.result["calls"])) == (["pass"], True)
