"""Each outcome, from a real cause on real ranks."""

import shlex

import psutil
import pytest

BERT = ("check", "BertForMaskedLM")


@pytest.fixture
def forward(shardparity):
    def run(split, *more, model="BertForMaskedLM", axis="--tp"):
        checks = () if "--checks" in more else ("--checks", "forward")
        return shardparity("check", model, "--parallelizer", f"splits:{split}", axis, 2, *checks, *more)

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_built_in_pipeline_passes(shardparity, dtype):
    run = shardparity(*BERT, "--dtype", dtype, "--checks", "forward,roundtrip")
    assert (run.status, run.outcomes) == (0, ["pass", "pass"])
    assert 0 < run.results[0]["ratio"] < 2
    evidence = run.results[0]["evidence"]
    assert max(evidence["rank_bytes"]) < 0.66 * evidence["whole_bytes"]
    assert "bert.embeddings.word_embeddings" in evidence["left_whole"]


@pytest.mark.parametrize("model", ["LlamaForCausalLM", "MixtralForCausalLM", "MambaForCausalLM", "RwkvForCausalLM"])
def test_a_model_outside_the_core_families_needs_no_code(shardparity, model):
    assert shardparity("check", model, "--checks", "forward").outcomes == ["pass"]


@pytest.mark.parametrize(("split", "dtype"), [("rows", "float32"), ("rows", "bfloat16"), ("dtensor_mlp", "float32")])
def test_a_right_split_of_the_users_passes(forward, split, dtype):
    run = forward(split, "--dtype", dtype)
    assert (run.status, run.result["check"], run.result["outcome"]) == (0, "forward", "pass")


@pytest.mark.parametrize(
    ("split", "value", "words"),
    [
        ("bias_twice", "logits", "times the noise"),
        ("half_precision_reduce", "logits", "times the noise"),
        ("mask_dropped", "logits", "times the noise"),
        ("token_types_dropped", "logits", "times the noise"),
        ("vocabulary_edge_lost", "logits", "times the noise"),
        ("ExampleBakedIn", "logits", "times the noise"),
        ("first_mask_kept", "other_rows.loss", "times the noise"),
        ("labels_dropped", "loss", "is missing"),
        ("attentions_dropped", "type(states.attentions)", "is missing"),
        ("nan_in_padding", "logits", "NaN"),
        ("last_row_lost", "logits", "shape [4, 13, 211]"),
        ("widened", "logits", "float64"),
        ("bare_tuple", "logits", "is missing"),
    ],
)
def test_a_fault_is_a_mismatch(forward, split, value, words):
    run = forward(split)
    assert (run.status, run.result["outcome"], run.result["expected"]) == (1, "mismatch", False)
    assert run.result["findings"][0]["value"] == value
    assert words in run.result["message"]


def test_a_rank_may_keep_its_own_heads_but_they_are_judged(forward):
    run = forward("dtensor_attention", model="BertLMHeadModel")
    assert (run.result["outcome"], "its own heads" in run.out) == ("pass", True)
    assert forward("heads_reported_backwards").result["message"].startswith("states.attentions[0]")


def test_every_axis_must_be_split(forward):
    assert "nothing was split along ep" in forward("tp_alone", "--ep", 2).result["message"]


def test_a_split_may_hold_more_than_the_model_by_untying(forward):
    result = forward("untied_head", model="own_models:mostly_vocabulary").result
    assert result["outcome"] == "pass"
    assert min(result["evidence"]["rank_bytes"]) > result["evidence"]["whole_bytes"]


def test_an_untrained_models_zero_biases_hide_nothing(forward):
    run = forward("bias_twice", model="own_models:untrained_bert")
    assert (run.result["outcome"], "redrawn" in run.out) == ("mismatch", True)


def test_arrays_and_python_floats_are_values_too(forward):
    assert forward("scorer", model="own_models:scorer").result["outcome"] == "pass"
    assert forward("scorer", "--option", "scale=2", model="own_models:scorer").result["message"].startswith("scores")


def test_rows_are_not_assumed_to_come_first_outside_transformers(shardparity):
    assert shardparity("check", "own_models:sequence_first", "--checks", "forward,roundtrip").outcomes == [
        "pass",
        "pass",
    ]


def test_a_doubled_bias_shows_in_bfloat16_too(forward):
    assert forward("bias_twice", "--dtype", "bfloat16").result["outcome"] == "mismatch"


def test_the_cache_and_the_step_after_it_are_compared(forward):
    found = {finding["value"] for finding in forward("stale_cache", model="BertLMHeadModel").result["findings"]}
    assert "next_step.logits" in found
    assert any(name.endswith("layers[2].values") for name in found)


def test_a_mismatch_says_where_and_its_command_repeats_it(forward, shardparity):
    run = forward("one_element_on_rank_one", "--seed", 3)
    first = run.result["findings"][0]
    assert (first["value"], first["rank"], first["position"]) == ("logits", 1, [1, 2, 7])
    assert first["error"] == pytest.approx(1e-3, rel=0.01)
    assert first["ratio"] == pytest.approx(first["error"] / first["noise"])
    for words in ("logits on rank 1", "[1, 2, 7]", "times the noise", run.result["command"]):
        assert words in run.out

    again = shardparity(*shlex.split(run.result["command"])[1:]).result
    assert (again["id"], again["findings"]) == (run.result["id"], run.result["findings"])


def test_differences_in_padding_are_reported_and_do_not_fail(forward):
    run = forward("zeros_in_padding")
    assert run.result["outcome"] == "pass"
    assert "padded positions only" in run.out


def test_allclose_on_request(forward):
    assert forward("half_precision_reduce", "--atol", 0.05).result["outcome"] == "pass"
    strict = forward("rows", "--atol", 0, "--rtol", 0).result
    assert (strict["outcome"], strict["ratio"]) == ("mismatch", None)


@pytest.mark.parametrize(
    ("split", "axis"),
    [
        ("nothing", "--pp"),
        ("nothing", "--tp"),
        ("nothing", "--fsdp"),
        ("nothing", "--dp"),
        ("nothing_but_a_collective", "--tp"),
        ("same_weight_dropped_everywhere", "--pp"),
        ("same_weight_dropped_everywhere", "--tp"),
        ("weights_renamed_as_buffers", "--pp"),
        ("weights_renamed_as_buffers", "--tp"),
        ("weights_out_of_sight", "--pp"),
    ],
)
def test_splitting_nothing_is_inconclusive(forward, split, axis):
    run = forward(split, axis=axis)
    assert (run.status, run.result["outcome"]) == (1, "inconclusive")


def test_splitting_nothing_does_not_pass_the_round_trip_either(shardparity):
    assert (
        shardparity(*BERT, "--parallelizer", "round_trips:Idle", "--checks", "forward,roundtrip").outcomes
        == ["inconclusive"] * 2
    )


def test_a_blind_output_is_inconclusive(shardparity, forward):
    result = shardparity("check", "own_models:all_zeros", "--checks", "forward").result
    assert (result["outcome"], result["blind"]) == ("inconclusive", ["output", "other_rows"])
    assert forward("bias_twice", "--atol", 100).result["outcome"] == "inconclusive"


def test_an_exception_is_an_error_and_never_a_decline(forward):
    run = forward("raising")
    assert (run.status, run.result["outcome"]) == (1, "error")
    assert run.result["message"].startswith("rank 1 raised NotImplementedError")
    assert "rank 0 stood in all_reduce, called from forward (splits.py" in run.result["message"]
    assert "[bold]this[/bold]" in run.out
    assert "\x1b" not in run.out


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("crashing", "rank 1 was killed by SIGSEGV"),
        ("exiting", "rank 1 exited with status 0"),
        ("forgetting_to_return", "parallelize returned NoneType"),
    ],
)
def test_an_error_names_its_first_cause(forward, split, cause):
    result = forward(split).result
    assert result["outcome"] == "error"
    assert cause in result["message"].split(";")[0]


def test_a_crash_shows_where_it_happened(forward):
    details = forward("crashing").result["details"]
    assert ("in crashing" in details, "Extension modules" in details) == (True, False)


def test_a_hang_is_a_timeout_and_the_run_goes_on(shardparity):
    before = {child.pid for child in psutil.Process().children(recursive=True) if child.ppid() != psutil.Process().pid}
    run = shardparity(
        "run",
        "--models",
        "BertModel,BertForMaskedLM",
        "--parallelizer",
        "splits:hanging",
        "--tp",
        2,
        "--checks",
        "forward",
        "--timeout",
        2,
    )
    assert (run.status, run.outcomes) == (1, ["timeout", "timeout"])
    assert "rank 0 stood in all_reduce" in run.results[1]["message"]
    assert "rank 1 stood in hanging" in run.results[1]["message"]
    after = {child.pid for child in psutil.Process().children(recursive=True) if child.ppid() != psutil.Process().pid}
    assert after <= before


def test_a_decline_is_a_skip_that_proves_nothing(forward):
    run = forward("Declining")
    assert (run.result["outcome"], run.result["message"]) == ("unsupported", "only even vocabularies")
    assert (run.status, run.result["expected"]) == (1, True)
    assert "1 skipped" in run.out


def test_a_plain_function_cannot_take_the_round_trip(forward):
    lenient, strict = (forward("rows", "--checks", "forward,roundtrip", *flag) for flag in ([], ["--strict"]))
    assert lenient.outcomes == strict.outcomes == ["pass", "unsupported"]
    assert (lenient.status, strict.status) == (0, 1)


def test_a_model_that_fails_unsplit_is_unavailable(shardparity):
    run = shardparity("check", "own_models:wrong_inputs", "--checks", "forward,roundtrip")
    assert (run.status, run.outcomes) == (1, ["unavailable"] * 2)
    assert "the unsplit model raised RuntimeError" in run.results[0]["message"]


def test_a_pipeline_may_answer_on_its_last_stage_alone(forward):
    assert forward("last_stage_answers", axis="--pp").result["outcome"] == "pass"
    assert forward("last_stage_answers", "--option", "scale=1.001", axis="--pp").result["outcome"] == "mismatch"


def test_a_third_partys_patches_do_not_reach_the_next_case(shardparity):
    run = shardparity(
        "run",
        "--models",
        "BertModel,BertForMaskedLM",
        "--parallelizer",
        "splits:patching_torch",
        "--tp",
        2,
        "--checks",
        "forward",
    )
    assert run.outcomes == ["pass", "pass"]


def test_a_registered_class_is_the_one_that_is_tested(shardparity):
    run = ("check", "BertModel", "--imports", "registering", "--checks", "forward")
    assert shardparity(*run).result["outcome"] == "mismatch"
    assert shardparity(*run, "--option", "shift=0").result["outcome"] == "pass"
