"""The built-in expert parallelism."""

import pytest


@pytest.mark.parametrize("model", ["Qwen2MoeForCausalLM", "Llama4ForCausalLM", "JetMoeForCausalLM"])
def test_each_layout_of_experts_is_split(shardparity, model):
    result = shardparity("check", model, "--ep", 2, "--checks", "gradients").result
    assert result["outcome"] == "pass"
    assert max(result["evidence"]["rank_bytes"]) < 0.85 * result["evidence"]["whole_bytes"]


@pytest.mark.slow
def test_split_experts_are_put_back_and_saved(shardparity):
    finished = shardparity("check", "MixtralForCausalLM", "--ep", 2, "--checks", "roundtrip,checkpoint")
    assert finished.outcomes == ["pass", "pass"]


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["--tp", "--fsdp"])
def test_experts_are_split_beside_another_axis(shardparity, axis):
    assert shardparity("check", "MixtralForCausalLM", "--ep", 2, axis, 2, "--checks", "gradients").outcomes == ["pass"]


def test_a_dense_model_is_declined(shardparity):
    result = shardparity("check", "LlamaModel", "--ep", 2, "--checks", "forward").result
    assert (result["outcome"], result["message"]) == ("unsupported", "the model has no experts to split along ep")
