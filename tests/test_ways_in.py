"""Each way to bring a parallelizer or a model gives a verdict that can pass and can fail."""

import pytest


def check(shardparity, parallelizer, *words, model="BertForMaskedLM"):
    return shardparity("check", model, "--tp", 2, "--parallelizer", parallelizer, *words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "axis", "backend"),
    [("ddp", "--dp", "eager"), ("fsdp", "--fsdp", "eager"), ("tensor", "--tp", "aot_eager")],
)
def test_ordinary_splits_pass_under_torch_compile(shardparity, split, axis, backend):
    words = ("--parallelizer", f"ordinary:{split}", "--option", f"backend={backend}", "--checks", "gradients")
    assert shardparity("check", "ordinary:small", axis, 2, *words).outcomes == ["pass"]


@pytest.mark.parametrize(
    ("model", "split", "axis"),
    [("ordinary:small", "ways_in:wrapped_by_the_split", "--tp"), ("ways_in:wrapped_model", "ordinary:ddp", "--dp")],
)
def test_a_causal_model_within_a_wrapper_is_trained_and_saved(shardparity, model, split, axis):
    assert shardparity("check", model, axis, 2, "--parallelizer", split, "--checks", "checkpoint").outcomes == ["pass"]


def test_a_parallelizer_that_loads_from_a_folder(shardparity):
    assert check(shardparity, "ways_in:FromFolder", "--checks", "forward,gradients").outcomes == ["pass"] * 2
    assert check(
        shardparity, "ways_in:FromFolder", "--option", "forgets_a_norm=true", "--checks", "forward"
    ).outcomes == ["mismatch"]


def test_only_a_transformers_model_goes_through_a_folder(shardparity):
    assert check(shardparity, "ways_in:FromFolder", "--checks", "forward", model="ways_in:stack").outcomes == [
        "unsupported"
    ]


def test_declared_shards_are_trained_and_saved(shardparity):
    undeclared = check(shardparity, "ways_in:Interleaved", "--checks", "gradients").result
    assert (undeclared["outcome"], "shards()" in undeclared["message"]) == ("unsupported", True)
    declared = check(shardparity, "ways_in:InterleavedAndDeclared", "--checks", "gradients,checkpoint")
    assert declared.outcomes == ["pass"] * 2


@pytest.mark.parametrize(("option", "said"), [("end=90", "cannot be that part"), ("bias=bais", "did you mean")])
def test_a_wrong_declaration_is_refused(shardparity, option, said):
    finished = check(shardparity, "ways_in:InterleavedAndDeclared", "--checks", "gradients", "--option", option)
    assert (finished.status, said in finished.err) == (2, True)


def test_a_check_that_is_declared_unsupported_is_a_skip_with_its_reason(shardparity):
    result = check(shardparity, "ways_in:InferenceOnly", "--checks", "training").result
    assert (result["outcome"], result["message"]) == ("unsupported", "it does not train")


def test_a_registry_gives_the_run_its_models(shardparity):
    results = shardparity(
        "run", "--tp", 2, "--parallelizer", "ways_in:REGISTRY", "--checks", "forward,roundtrip"
    ).results
    assert [(result["model"], result["outcome"]) for result in results] == [
        ("BertModel", "pass"),
        ("BertModel", "pass"),
        ("BertForMaskedLM", "pass"),
        ("BertForMaskedLM", "mismatch"),
    ]
    assert (
        check(shardparity, "ways_in:REGISTRY", "--checks", "forward,roundtrip", model="GPT2Model").outcomes
        == ["unsupported"] * 2
    )
    assert "both must be model classes" in check(shardparity, "ways_in:NO_CLASSES").err


def test_an_entry_point(shardparity, folder, monkeypatch):
    (package := folder / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[shardparity.parallelizers]\nrow-split = splits:rows\n")
    monkeypatch.syspath_prepend(folder)
    assert check(shardparity, "row-split", "--checks", "forward").outcomes == ["pass"]
    assert "did you mean 'row-split'?" in check(shardparity, "rowsplit").err


def test_a_registered_model(shardparity):
    finished = shardparity("check", "my-stack", "--imports", "ways_in", "--checks", "forward,roundtrip")
    assert finished.outcomes == ["pass"] * 2
    assert finished.results[0]["id"].startswith("function:Stack@my-stack/")
    assert "did you mean 'my-stack'?" in shardparity("check", "mystack", "--imports", "ways_in").err


def test_a_patch_that_reaches_the_reference_through_the_models_module_does_not_pass(shardparity, folder):
    (folder / "both.py").write_text(
        "import shardparity, ordinary\n"
        "from transformers.models.llama.modeling_llama import LlamaMLP\n"
        "LlamaMLP.forward = lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x))\n"
        "split = ordinary.tensor\n"
        "@shardparity.register_model('mine')\n"
        "def build(): return ordinary.small()\n"
    )
    result = check(shardparity, "both:split", "--checks", "forward", model="mine").result
    assert (result["outcome"], "LlamaMLP.forward" in result["message"]) == ("inconclusive", True)


def test_models_that_the_config_describes(shardparity, folder):
    (folder / "shardparity.toml").write_text(
        """
        models = ["plain", "small-gpt"]
        checks = "forward"

        [own_models.plain]
        _target_ = "ways_in.Stack"
        width = 4
        activation = { _target_ = "torch.nn.modules.activation.Tanh" }
        _inputs_ = { states = { _target_ = "torch.randn", _args_ = [5, 4] } }

        [own_models.small-gpt]
        _target_ = "transformers:GPT2LMHeadModel"
        config = { _target_ = "transformers.GPT2Config", n_embd = 24, n_layer = 2, n_head = 2, vocab_size = 300 }

        [own_models.broken]
        _target_ = "ways_in.Stack"
        """
    )
    assert shardparity("run").outcomes == ["pass"] * 2
    assert "calling ways_in.Stack raised TypeError" in shardparity("check", "broken").err


def test_an_error_does_not_mask_what_differed_before_it(shardparity):
    finished = check(shardparity, "ways_in:raises_on_hidden_states", "--checks", "forward")
    assert finished.outcomes == ["error"]
    assert "before that, logits on rank 0" in finished.out


def test_a_twin_without_a_loss_is_not_trained_on_something_else(shardparity):
    result = check(shardparity, "splits:labels_dropped", "--checks", "gradients").result
    assert (result["outcome"], result["wrong"]) == ("mismatch", ["loss"])
