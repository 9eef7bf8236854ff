import io
import shlex
from functools import cache
from random import Random

import pytest
import torch
from rich.console import Console

from shardparity.catalog.classes import find_class
from shardparity.results.result import Outcome, Result
from shardparity.run import matrix
from shardparity.selftest.mutants import planting, report, trial
from shardparity.selftest.mutants.calls import draw_calls
from shardparity.selftest.mutants.conditions import Condition
from shardparity.selftest.mutants.drawing import draw_mutants
from shardparity.selftest.mutants.hosts import share_out
from shardparity.selftest.mutants.mutant import Mutant, Witnessed
from shardparity.selftest.mutants.places import find_places
from shardparity.selftest.mutants.planting import corrupt
from shardparity.selftest.mutants.witness import Witness
from shardparity.system.errors import UsageError

HOSTS = {host.kind: host for host, _ in share_out(5)}
NO_MLP = {"place": "output", "target": "model.layers.*.mlp", "corruption": "zeroed"}


@cache
def witness_of(kind):
    return Witness(find_class(HOSTS[kind].model), kind, seed=0)


def find(**fields):
    return witness_of("decoder").find(Mutant(**NO_MLP | fields), Random(0))


def test_hosts_take_turns():
    assert set(HOSTS) == {"decoder", "encoder", "seq2seq", "image", "audio"}
    assert [share for _, share in share_out(500)] == [84, 84, 83, 83, 83, 83]
    assert [share for _, share in share_out(2)] == [1, 1]


@pytest.mark.parametrize(
    ("corruption", "wanted"),
    [
        ("scaled", [[2, 4], [6, 8]]),
        ("zeroed", [[0, 0], [0, 0]]),
        ("shifted", [[3, 4], [1, 2]]),
        ("last-row-lost", [[1, 2], [0, 0]]),
        ("half-lost", [[1, 0], [3, 0]]),
    ],
)
def test_a_corruption_changes_values_alone(corruption, wanted):
    tensor = torch.tensor([[1.0, 3], [2, 4]]).T
    changed = corrupt(tensor, Mutant(**NO_MLP | {"corruption": corruption, "factor": 2}))
    assert (changed.tolist(), changed.stride()) == (wanted, tensor.stride())


@pytest.mark.parametrize("kind", HOSTS)
def test_the_fault_sees_the_call_that_was_drawn(kind):
    witness = witness_of(kind)
    for call in [call for call in draw_calls(Random(0), witness.usage, [], False, 60) if call.size < 100][:12]:
        model = witness.model_for(call)
        fault = planting.Fault(model, Mutant(place="argument", target="nothing", corruption="dropped"))
        fault.plant()
        witness.observe(model, call, backward=False)
        assert fault.facts == call.facts


def test_ranges_and_arguments_are_the_models():
    decoder, encoder = witness_of("decoder").usage, witness_of("encoder").usage
    assert (decoder.lengths, encoder.lengths) == ((1, 4096), (1, 512))
    assert "num_items_in_batch" in decoder.optional
    assert "token_type_ids" in set(encoder.optional) - set(decoder.optional)


def test_the_axis_of_tokens_is_found():
    tokens = {place.name: place.tokens for place in find_places(witness_of("audio"))[0]}
    assert (tokens["wav2vec2.feature_extractor"], tokens["lm_head"]) == (2, 1)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"when": ["cache=several", "mask=left"]}, "on a cache of"),
        ({"when": ["position>3000"]}, "moves by"),
        ({"place": "gradient", "when": ["frozen=something"]}, "the gradient of"),
        ({"place": "weight", "target": "lm_head.weight"}, "the gradient of lm_head.weight"),
        ({"place": "argument", "target": "input_ids"}, "with"),
        ({"place": "argument", "target": "labels", "corruption": "dropped"}, "loss is missing"),
    ],
)
def test_a_fault_that_changes_something_has_a_witness(fields, said):
    assert said in find(**fields).witness


@pytest.mark.parametrize(
    "fields",
    [
        {"corruption": "scaled", "factor": 1 + 1e-6},
        {"corruption": "shifted", "axis": 1, "when": ["length=1"]},
        {"when": ["mask=left", "given-attention_mask"]},
        {"place": "argument", "target": "attention_mask", "corruption": "dropped", "when": ["mask=ones"]},
        # Under a causal mask, this changes the padding alone.
        {
            "place": "argument",
            "target": "attention_mask",
            "corruption": "dropped",
            "when": ["mask=right", "cache=empty"],
        },
        {"place": "argument", "target": "input_ids", "corruption": "dropped"},
    ],
)
def test_one_that_changes_nothing_or_only_raises_has_none(fields):
    assert find(**fields) is None


def test_a_gradient_that_is_only_rounding_is_no_witness():
    mutant = Mutant(place="weight", target="bert.encoder.layer.*.attention.self.key.bias", corruption="zeroed")
    assert witness_of("encoder").find(mutant, Random(0)) is None


def test_a_mutant_whose_own_code_raises_is_broken(monkeypatch):
    monkeypatch.setattr(planting, "corrupt", lambda *_: 1 / 0)
    assert find().is_broken


def test_the_seed_decides_the_mutants():
    def draw(seed, count):
        return draw_mutants(find_class(HOSTS["encoder"].model), HOSTS["encoder"], seed, count)[0]

    assert draw(0, 2)[:1] == draw(0, 1) != draw(1, 1)


def test_conditions_are_read_and_refused():
    assert str(Condition.parse("length!%8")) == "the length is no multiple of 8"
    for text in ("rows%0", "mode=fast", "rows"):
        with pytest.raises(UsageError, match="is no condition"):
            Mutant.parse(NO_MLP | {"when": [text]}, "--option")


def keep_checks(monkeypatch, *names):
    """`selftest` has no --checks."""
    monkeypatch.setattr(matrix, "CHECKS", {name: matrix.CHECKS[name] for name in names})


@pytest.mark.slow
def test_mutants_are_caught_survive_or_are_broken(shardparity, monkeypatch):
    mutants = [
        Mutant(**NO_MLP, rank=1),
        Mutant(place="weight", target="model.layers.0.mlp.up_proj.weight", corruption="scaled", factor=2),
        Mutant(**NO_MLP, when=["rows>100000"]),
        Mutant(place="weight", target="lm_head.nothing", corruption="zeroed"),
    ]
    keep_checks(monkeypatch, "forward", "gradients")
    monkeypatch.setattr(report, "share_out", lambda count: [(HOSTS["decoder"], count)])
    monkeypatch.setattr(trial, "_draw", lambda *_: ([Witnessed(each, "a call") for each in mutants], 7))
    finished = shardparity("selftest", "--mutants", 4, "--out", "run.json")
    assert finished.status == 1
    assert ["all", "4", "2", "1", "1", "7"] in [line.split() for line in finished.out.splitlines()]
    assert "forward mismatch 1, gradients mismatch 1" in finished.out
    assert "the number of rows is above 100000" in finished.out
    assert finished.document["complete"]

    command = next(line for line in finished.out.splitlines() if "repeat with" in line).partition("shardparity ")[2]
    repeated = shardparity(*shlex.split(command), "--checks", "forward")
    assert (repeated.result["outcome"], repeated.result["options"]) == ("pass", mutants[2].options)


def test_a_check_that_the_right_split_fails_catches_nothing(shardparity, monkeypatch):
    keep_checks(monkeypatch, "forward")
    monkeypatch.setattr(trial, "PARALLELIZER", "shardparity.selftest.planted.encoder:split")
    finished = shardparity("selftest", "--mutants", 1)
    assert finished.status == 1
    assert "forward is left out" in finished.out
    assert "caught 0 of 1 mutants" in finished.out


@pytest.mark.parametrize(("missed", "status"), [(5, 0), (6, 1)])
def test_99_percent_are_needed(missed, status):
    def tried(outcome):
        result = Result.model_construct(outcome=outcome, check="forward")
        return trial.Trial(Witnessed(Mutant(**NO_MLP), ""), "", {"forward": result})

    trials = [tried(Outcome.TIMEOUT)] * missed + [tried(Outcome.MISMATCH)] * (500 - missed)
    assert report.conclude(Console(file=io.StringIO()), [trial.Tried(HOSTS["decoder"], trials, 0)]) == status


@pytest.mark.parametrize("words", ["0", "-3", "many", "1.5", "", "99999", "5 tanh-gelu", "5 --dtype bf16"])
def test_a_wrong_call_is_refused(shardparity, words):
    finished = shardparity("selftest", "--mutants", *words.split(" "))
    assert (finished.status, finished.err.count("\n"), "--mutants" in finished.err) == (2, 1, True)
