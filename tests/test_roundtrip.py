"""The round trip notices each thing that can come back wrong."""

import pytest


@pytest.fixture
def round_trip(shardparity):
    def run(parallelizer, *more):
        words = ("--parallelizer", f"round_trips:{parallelizer}", "--tp", 2, "--checks", "roundtrip")
        return shardparity("check", "BertForMaskedLM", *words, *more).result

    return run


def test_a_true_round_trip_passes(round_trip):
    assert round_trip("Undoable")["outcome"] == "pass"


@pytest.mark.parametrize(
    ("fault", "value"),
    [
        ("order", "joined: bert.encoder.layer.0.output.dense.weight"),
        ("stale", "changed while split: bert.encoder.layer.0.output.dense.weight"),
        ("untied", "joined: tie of cls.predictions.decoder.weight"),
        ("frozen", "joined: bert.embeddings.word_embeddings.weight.requires_grad"),
        ("thawed", ".requires_grad"),
        ("hook left", "joined: hooks of bert.embeddings"),
        ("hook lost", "joined: hooks of"),
        ("padding_idx", "joined: bert.embeddings.word_embeddings.padding_idx"),
        ("eval", "training mode of the model"),
        ("config", "joined: config.num_attention_heads"),
        ("dtype", "joined: bert.embeddings.word_embeddings.weight"),
        ("buffer", "joined: bert.embeddings.token_type_ids"),
        ("module type", "joined: type of bert.embeddings.LayerNorm"),
        ("patched", "joined: patched methods of bert.embeddings.LayerNorm"),
        ("still split", "joined: type of bert.encoder.layer.0.output.dense"),
        ("device", "joined: bert.encoder.layer.0.attention.self.query.weight.device"),
    ],
)
def test_a_fault_is_named(round_trip, fault, value):
    result = round_trip("Undoable", "--option", f"fault={fault}")
    assert result["outcome"] == "mismatch"
    assert any(value in finding["value"] for finding in result["findings"])


def test_one_bit_on_one_rank(round_trip):
    findings = round_trip("Undoable", "--option", "fault=last bit")["findings"]
    weight = "joined: bert.embeddings.LayerNorm.weight"
    assert [(each["rank"], each["position"]) for each in findings if each["value"] == weight] == [(1, [5])]


def test_it_does_not_pass_where_the_second_trip_cannot_be_made(shardparity):
    result = shardparity("check", "own_models:growing", "--checks", "roundtrip").result
    assert result["outcome"] == "unavailable"
    assert "when it is called" in result["message"]


def test_the_second_split_must_work(round_trip):
    assert round_trip("OnlyOnce")["message"].startswith("second split")
