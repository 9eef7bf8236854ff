"""`dropout` passes any right way to draw, and fails for each wrong one."""

import pytest

BERT = "BertForMaskedLM"


@pytest.fixture
def verdict(shardparity):
    def run(split, *options, axis="--tp", model=BERT, varied=False):
        words = [word for option in options for word in ("--option", option)]
        words += ["--parallelizer", split, "--checks", "dropout"]
        return shardparity("check", model, axis, 2, *words, varied=varied).result

    return run


@pytest.mark.parametrize(
    ("split", "options", "axis"),
    [
        ("builtin", [], "--tp"),
        ("builtin", [], "--pp"),
        ("splits:replicated", [], "--dp"),
        ("dropouts:recomputed", ["same_masks=true"], "--tp"),
        ("dropouts:by_runs_of_tokens", ["is_apart=true"], "--tp"),
    ],
)
def test_a_right_split_passes(verdict, split, options, axis):
    assert verdict(split, *options, axis=axis)["outcome"] == "pass"


@pytest.mark.parametrize(
    ("split", "option", "value"),
    [
        ("dropouts:rewritten", "fault=lost", "loss"),
        ("dropouts:rewritten", "fault=unscaled", "loss"),
        ("dropouts:rewritten", "fault=too many", "the share that dropout drops"),
        ("dropouts:rewritten", "fault=rows alike", "the share that dropout drops"),
        ("dropouts:rewritten", "fault=ranks apart", "masks that differ between ranks"),
        ("dropouts:rewritten", "fault=same every pass", "masks that are kept between passes"),
        ("dropouts:rewritten", "fault=other mask in backward", "the gradient against the loss"),
        ("dropouts:rewritten", "fault=mode fixed", "evaluation loss"),
        ("dropouts:recomputed", "same_masks=false", "masks of the backward pass"),
        ("dropouts:by_runs_of_tokens", "is_apart=false", "masks that are shared"),
    ],
)
def test_each_fault_is_a_mismatch(verdict, split, option, value):
    result = verdict(split, option)
    assert (result["outcome"], value in result["wrong"]) == ("mismatch", True)


def test_dropout_of_ones_own_passes_in_every_call(verdict):
    assert verdict("dropouts:rewritten", varied=True)["outcome"] == "pass"


def test_heads_on_ranks_that_are_seeded_alike_share_their_masks(verdict):
    assert verdict("splits:dtensor_attention")["wrong"] == ["masks that are shared"]


@pytest.mark.parametrize("name", ["LxmertModel", "ProphetNetForCausalLM"])
def test_the_built_in_split_follows_blocks_that_overlap_or_attend_twice(shardparity, name):
    assert shardparity("check", name, "--tp", 2, "--checks", "dropout").outcomes == ["pass"]


def test_it_is_on_by_default_where_the_model_has_dropout():
    from shardparity.config.settings import Settings
    from shardparity.run.session import Session

    with Session(Settings()) as session:
        checks = [{case.check for case in session.select(name).cases} for name in (BERT, "LlamaForCausalLM")]
    assert ["dropout" in each for each in checks] == [True, False]


def test_asked_of_a_model_without_any_it_is_a_counted_skip(shardparity):
    finished = shardparity("check", "LlamaForCausalLM", "--checks", "roundtrip,dropout")
    assert (finished.outcomes, "1 skipped" in finished.out) == (["pass", "unavailable"], True)


def test_masks_that_the_unsplit_model_repeats_are_not_blamed_on_the_split(shardparity):
    """Reformer's hashing seeds the default generator in each call."""
    result = shardparity("check", "ReformerForQuestionAnswering", "--pp", 2, "--checks", "dropout").result
    assert result["outcome"] == "pass"
    assert any("has it too" in note and "the pass before" in note for note in result["notes"])


def test_a_gap_that_only_some_masks_leave_is_no_fault(shardparity):
    """Under the first masks, this right split's slope is 0.4% off."""
    assert shardparity("check", "DistilBertForMultipleChoice", "--fsdp", 2, "--checks", "dropout").outcomes == ["pass"]
