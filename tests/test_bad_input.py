"""A wrong call or file gets one line that names the cause and the way out, exit status 2, and no run file."""

import subprocess
import sys

import pytest


def assert_refused(run, *words):
    assert (run.status, run.out, run.document) == (2, "", None)
    (line,) = run.err.splitlines()
    assert "; " in line
    for word in words:
        assert word in line


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("check BertForMaskLM", ["unknown model", "'BertForMaskedLM'"]),
        ("check gpt-2", ["did you mean 'gpt2'"]),
        ("check BERT", ["did you mean 'bert'"]),
        ("check qqqqqq", ["unknown model", "shardparity list"]),
        ("check ./not/here", ["no such folder"]),
        ("check BertModel --pp 64", ["64 stages", "4 layers", "at most 4"]),
        ("check BertModel --layers-per-stage 1,1", ["places 2 layers", "has 4"]),
        ("check BertModel --pp 2 --layers-per-stage 1,1,2", ["3 entries"]),
        ("check BertModel --layers-per-stage 1,1,2", ["3 entries"]),
        ("check BertModel --pp 1", ["splits nothing"]),
        ("check BertModel --inference microbatch=1", ["did you mean 'microbatches'"]),
        ("check BertModel --embedding-slices 2 --embedding-slices-per-stage 1,1", ["both given; keep one"]),
        ("check BertModel --tp 2 --projection-slices-per-stage 1,1", ["2 entries but pp is 1"]),
        ("check BertModel --embedding-slices-per-stage 0,0", ["has no slice"]),
        ("check BertModel --training optimiser=sgd", ["did you mean 'optimizer'"]),
        ("check BertModel --checks training --training zero=2", ["add --dp 2"]),
        ("check BertModel --tp 2 --schedule 1f1b", ["a schedule is for a pipeline"]),
        ("check BertModel --pp 2 --schedule interleaved --layers-per-stage 2,2", ["2 entries a rank"]),
        ("check BertModel --schedule fast", ["use one of: gpipe, 1f1b, interleaved, zero-bubble"]),
        ("list bert --all", ["give one of them"]),
        ("check BertModel --pp 0", ["--pp: ", "1"]),
        ("check BertModel --pp two", ["pp", "'two'"]),
        ("check BertModel --device npu", ["'npu' is absent", "cpu"]),
        ("check BertModel --device cuda:99", ["'cuda:99' is absent"]),
        ("check BertModel --dtype float23", ["'float32'"]),
        ("check BertModel --checks foward", ["'forward'"]),
        ("check BertModel --timeout -1", ["timeout"]),
        ("check BertModel --atol nan", ["atol"]),
        ("check BertModel --option depth=3", ["'depth'", "microbatches"]),
        ("check BertModel --option depth", ["NAME=VALUE"]),
        ("check BertModel --axis tp=2", ["'tp'"]),
        ("check BertModel --parallelizer magic", ["module:attribute"]),
        ("check BertModel --parallelizer nowhere:split", ["no module 'nowhere'", "PYTHONPATH"]),
        ("check BertModel --parallelizer splits:row", ["'rows'"]),
        ("check BertModel --class BertModel", ["--class"]),
        ("check BertModel --config absent.toml", ["absent.toml"]),
        ("check BertModel --out .", ["--out"]),
        ("check BertModel --frobnicate", ["--frobnicate", "--help"]),
        ("check BertModel --tp 2 --parallelizer splits:nothing --option depth=3", ["depth"]),
        ("check own_models:mlp --class BertModel", ["--class"]),
        ("check own_models:mlp --attention eager", ["--attention"]),
        ("check own_models:no_inputs", ["(model, inputs)"]),
        ("check", ["MODEL"]),
        ("check BertModel --fsdp 1000000", ["1000000 ranks", "memory"]),
        ("run --profile fast", ["quick"]),
        ("run --models bert,brt", ["'brt'"]),
        ("run --profile pretrained --models openai/whisper-tin", ["'openai/whisper-tiny'"]),
    ],
)
def test_a_wrong_call(shardparity, call, words):
    assert_refused(shardparity(*call.split()), *words)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("model.safetensors", None, ["no weights", "save_pretrained"]),
        ("model.safetensors", b"cut short", ["cannot load the weights"]),
        ("config.json", None, ["no config.json"]),
        ("config.json", b'{"model_type": "gpt2", "n_embd": 24, "n_layer": 4}', ["shapes", "config.json"]),
        ("config.json", b"{", ["config.json"]),
        ("config.json", '{"model_type": "gpt2"}'.encode("utf-8-sig"), ["byte-order mark"]),
        ("config.json", '{"model_type": "gpt2"}'.encode("utf-16"), ["byte-order mark"]),
        ("config.json", b'{"model_type": "not-yet-invented"}', ["config.json", "upgrade"]),
        ("config.json", b'{"model_type": "x", "auto_map": {"AutoConfig": "own.Config"}}', ["remote code"]),
    ],
)
def test_a_broken_checkpoint(shardparity, save_tiny, file, content, words):
    checkpoint = save_tiny("GPT2Model")
    if content is None:
        (checkpoint / file).unlink()
    else:
        (checkpoint / file).write_bytes(content)
    assert_refused(shardparity("check", checkpoint), *words)


def test_a_git_lfs_pointer_in_place_of_weights(shardparity, save_tiny):
    checkpoint = save_tiny("GPT2Model")
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(shardparity("check", checkpoint, "--trust-pickles"), "git lfs pull")


def test_weights_of_another_model(shardparity, save_tiny):
    (save_tiny("BertModel", "other") / "model.safetensors").replace(save_tiny("GPT2Model") / "model.safetensors")
    assert_refused(shardparity("check", "checkpoint"), "holds no weights of GPT2Model")


def test_a_class_of_another_family(shardparity, save_tiny):
    assert_refused(shardparity("check", save_tiny("GPT2Model"), "--class", "BertModel"), "gpt2 checkpoint")


def test_a_file_that_is_not_a_run_is_never_overwritten(shardparity, folder):
    (folder / "config.json").write_text('{"precious": true}')
    assert_refused(shardparity("check", "BertModel", "--out", "config.json"), "not a run file")
    assert (folder / "config.json").read_text() == '{"precious": true}'


@pytest.mark.parametrize("hub_id", ["nobody/no-such-model", "no-such-model"])
def test_the_installed_command_prints_nothing_but_the_line(folder, hub_id):
    call = [sys.executable, "-m", "shardparity", "check", hub_id]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        done = subprocess.run(call, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert f"{hub_id} is not a folder, the cache lacks the config, and the Hub is switched off" in line
