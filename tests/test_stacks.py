"""The stacks that people train with: each right version passes, and a subtly wrong one fails at the right place."""

import re

import pytest

from shardparity import Plan, UsageError

LLAMA = "LlamaForCausalLM"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def check(shardparity):
    """A word that starts with a colon names something in own_stacks."""

    return lambda line, **how: shardparity("check", *re.sub(r"(^| |=):", r"\1own_stacks:", line).split(), **how)


@pytest.mark.parametrize("name", ["context_parallel", "lora", "plain_module", "own_optimizer", "own_schedule"])
def test_an_example_runs(name, folder, project_root, monkeypatch):
    """Each raises unless its checks pass."""
    monkeypatch.syspath_prepend(project_root / "examples")
    file, names = project_root / f"examples/{name}.py", {"__name__": "__main__"}
    exec(compile(file.read_text(), file, "exec"), names)
    assert "assert_parity(" in file.read_text().rpartition("__main__")[2]


def test_cp_is_an_axis():
    assert Plan(cp=2, tp=2) == Plan(tp=2, axes={"cp": 2})
    with pytest.raises(UsageError, match="given twice"):
        Plan.parse({"cp": 2, "axes": {"cp": 4}}, "plan")


@pytest.mark.parametrize(
    "line",
    [
        ":by_token --cp 2 --parallelizer :in_parts --checks forward,gradients",
        ":by_token --cp 2 --parallelizer :in_parts --option striped=true --checks forward",
        ":by_position --tp 2 --parallelizer :positional_only --checks gradients",
        ":on_meta --tp 2 --parallelizer :through_meta --checks forward",
        ":tagger --tp 2 --parallelizer :by_blocks --checks training --training optimizer=muon",
        slow(":by_token --cp 2 --parallelizer :summed_as_stated --checks gradients"),
        slow(":tagger --pp 2 --parallelizer :ByHand"),
        slow(":with_dropout_and_statistics --pp 2 --parallelizer :pipeline --checks training,dropout"),
        slow(":tagger --tp 2 --parallelizer lightning --option parallelize_fn=:fabric_style"),
        slow(":tagger --tp 2 --parallelizer :by_blocks --checks checkpoint --training optimizer=torch.optim:NAdam"),
        slow(":tagger --fsdp 2 --parallelizer :in_bfloat16 --dtype bfloat16"),
        slow(
            f"{LLAMA} --cp 2 --parallelizer :zigzag --skip-calls extras --checks forward,gradients,training,checkpoint"
        ),
        slow(f"{LLAMA} --fsdp 2 --training optimizer=muon --checks training,checkpoint"),
        slow(f"{LLAMA} --fsdp 2 --lora"),
        slow("GPT2LMHeadModel --dp 2 --lora --checks gradients,checkpoint"),
        slow("adapted:build --tp 2 --parallelizer adapted:split"),
        slow("adapted:with_inputs --tp 2 --parallelizer adapted:split --checks forward,generate"),
    ],
)
def test_a_right_version_passes_every_check(check, line):
    finished = check(line, varied=True)
    assert set(finished.outcomes) == {"pass"}, finished.out


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (":by_token --cp 2 --parallelizer :in_parts --option swapped=true --checks forward", "output"),
        (":by_token --cp 2 --parallelizer :in_parts --option swapped=true --option striped=true --checks forward",
         "output"),
        (":by_token --cp 2 --parallelizer :in_parts --option summed=true --checks gradients", "gradient of head.bias"),
        (":by_name --tp 2 --parallelizer :loss_of_one_rank --checks gradients", "loss"),
        (":on_meta --tp 2 --parallelizer :through_meta --option initialized=false --checks forward", "output[*]"),
        (":mixture --dp 2 --parallelizer :replicated --checks training --training after_step=:balance_by_own_counts",
         "trained buffer bias"),
        (":tagger --pp 2 --parallelizer :divided_twice --checks gradients", "gradient of head.bias"),
        slow(":tagger --pp 2 --parallelizer :ByHandDividedTwice --checks gradients",
             "accumulated gradient of head.bias"),
        slow(":mixture --dp 2 --parallelizer :replicated --checks training --training optimizer=:groups_by_name",
             "the optimizer's groups"),
        slow(":tagger --tp 2 --parallelizer :by_blocks --checks training --training optimizer=:muon_on_shards",
             "update of blocks.*.up.weight"),
        slow("adapted:build --tp 2 --parallelizer adapted:SavesItsOwnPart --checks checkpoint",
             "lost by the parallelizer's save_pretrained"),
    ],
)  # fmt: skip
def test_a_wrong_version_is_a_mismatch_in_that_value(check, line, value):
    finished = check(line)
    assert (finished.result["outcome"], value in finished.result["wrong"]) == ("mismatch", True), finished.out


def test_a_function_that_splits_nothing_along_cp_proves_nothing(check):
    result = check(":by_token --cp 2 --parallelizer :splits_nothing --checks forward").result
    assert (result["outcome"], "every rank computes the same products" in result["message"]) == ("inconclusive", True)


def test_wrong_positions_are_blamed_on_the_rotary_embedding(check):
    line = f"{LLAMA} --cp 2 --parallelizer :positions_in_plain_order --checks forward --skip-calls extras,varied"
    result = check(line, diagnosis=True).result
    assert result["diagnosis"]["module"] == "model.rotary_emb"
    assert any("in zigzag order" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        (f"{LLAMA} --fsdp 2 --parallelizer :without_a_cache", "--skip-calls cache"),
        (":tagger --fsdp 2 --parallelizer :in_bfloat16", "--dtype bfloat16"),
        slow(f"{LLAMA} --cp 2 --parallelizer :zigzag", "--skip-calls extras"),
        slow(f"{LLAMA} --cp 2 --parallelizer :any_length --skip-calls extras", "--length-multiple 4"),
    ],
)
def test_a_right_split_passes_with_the_one_flag_that_its_message_names(check, line, flag):
    assert flag.removesuffix(" 4") in check(f"{line} --checks forward").result["message"]
    assert check(f"{line} --checks forward {flag}").outcomes == ["pass"]


@pytest.mark.parametrize(("split", "is_advised"), [("asserts_an_even_length", True), ("asserts_a_bias", False)])
def test_a_bare_assertion_gets_advice_on_lengths_only_if_it_is_about_them(check, split, is_advised):
    message = check(f"{LLAMA} --tp 2 --parallelizer :{split} --checks forward").result["message"]
    assert ("AssertionError" in message, "--length-multiple" in message) == (True, is_advised)


def test_inputs_from_a_function_get_varied_calls(check):
    line = ":tagger --tp 2 --parallelizer :wrong_for_one_token --checks forward"
    result = check(line, varied=True).result
    assert (result["outcome"], "length 1" in result["findings"][0]["call"]) == ("mismatch", True)
    assert "where your model gave" in result["message"]


def test_a_loss_in_a_tuple_gets_no_note_on_micro_batches(check):
    result = check(":by_name --tp 2 --parallelizer :by_blocks --checks gradients").result
    assert (result["outcome"], [note for note in result["notes"] if "cutting a batch" in note]) == ("pass", [])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (":never_initialized --tp 2", "no init_weights() or reset_parameters() sets gain"),
        (":mixture --dp 2 --training optimizer=moun", "did you mean 'muon'?"),
        (":mixture --dp 2 --training optimizer=muon --training zero=1", "training.zero works with adamw"),
        slow(":mixture --dp 2 --checks training --training optimizer=:no_optimizer", "returned a NoneType"),
    ],
)
def test_a_wrong_call_is_refused(check, line, said):
    finished = check(line)
    assert (finished.status, said in finished.err) == (2, True), finished.err


@pytest.mark.slow
def test_a_state_that_no_checkpoint_holds_is_a_counted_skip(check):
    line = ":mixture --dp 2 --parallelizer :replicated --checks training,checkpoint --training optimizer=:factored"
    assert check(line).outcomes == ["pass", "unsupported"]


def test_cover_lists_the_branch_that_no_call_reached(check, project_root):
    lines = (project_root / "tests/subjects/own_stacks.py").read_text().splitlines()
    number = lines.index("        dist.all_reduce(gradient := gradient / (1 if summed else 2), group=group)") + 1
    line = ":by_token --cp 2 --parallelizer :in_parts --cover --checks forward"
    assert f"own_stacks.py:{number}-{number + 1}, in in_parts" in check(line).out
    assert "in in_parts" not in check(f"{line},gradients").out


def test_one_traceback_is_printed_once_without_the_harness(check):
    printed = check(":by_token --tp 2 --parallelizer :raises --checks forward,gradients").out
    assert (printed.count("Traceback"), printed.count("  File "), "in raises" in printed) == (1, 1, True), printed
