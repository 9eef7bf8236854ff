"""Known failures are expected, and nothing else hides behind them."""

import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardparity.results.expectations import Expectations, fits
from shardparity.results.result import Result
from shardparity.results.run_file import Run
from shardparity.results.update_expectations import update_expectations
from shardparity.system.errors import UsageError

ENVIRONMENT = {"torch": "2.13.0+cpu", "device": "cuda", "devices": ["NVIDIA H100"]}


def result(model, outcome, wrong=(), message="", seed=0):
    facts = dict.fromkeys(["model_type", "task", "source", "location", "parallelizer", "variant", "command"], "")
    facts |= {"plan": {}, "plan_options": {}, "options": {}, "check": "forward", "dtype": "float32", "seconds": 0}
    return Result(
        **facts,
        id=f"tiny:{model}/mine/tp2/forward/float32/seed{seed}",
        model=model,
        seed=seed,
        outcome=outcome,
        wrong=list(wrong),
        message=message or outcome,
        expected=outcome in ("pass", "unsupported"),
    )


def entry(lines):
    return Expectations.parse(f'[[expect]]\ncase = "*:Bert*"\nreason = "known"\n{lines}', "known.toml")


@pytest.mark.parametrize(
    ("lines", "seen", "is_expected"),
    [
        ('outcome = "mismatch"', result("Bert", "mismatch", ["loss"]), True),
        ('outcome = "mismatch"', result("Bert", "error"), False),
        ('outcome = "mismatch"', result("Bert", "mismatch", ["loss", "error"]), False),
        ('outcome = ["mismatch", "error"]', result("Bert", "mismatch", ["loss", "error"]), True),
        ('outcome = ["mismatch", "error"]', result("Bert", "mismatch", ["loss", "timeout"]), False),
        ('outcome = "mismatch"', result("GPT2", "mismatch"), False),
        ('outcome = "mismatch"', result("Bert", "pass"), False),
        ('outcome = "mismatch"', result("Bert", "unsupported"), True),
        ('outcome = ["Mismatch", "pass"]', result("Bert", "pass"), True),
        ('outcome = "mismatch"\nexcept = "*/seed1"', result("Bert", "pass", seed=1), True),
        ('outcome = "mismatch"\nvalues = "loss"', result("Bert", "mismatch", ["loss", "logits"]), False),
        ('outcome = "mismatch"\nvalues = "states[*]"', result("Bert", "mismatch", ["states[*]"]), True),
        ('outcome = "error"\nmessage = "KeyError"', result("Bert", "error", message="rank 0 raised KeyError: x"), True),
        ('outcome = "error"\nmessage = "KeyError"', result("Bert", "error", message="rank 0 was killed"), False),
        ('outcome = "error"\nversions = { torch = ">=2.12,<2.14" }', result("Bert", "error"), True),
        ('outcome = "error"\nversions = { torch = "2.12.*" }', result("Bert", "error"), False),
        ('outcome = "error"\nversions = { torch = "2.12.*" }', result("Bert", "pass"), True),
        ('outcome = "error"\nversions = { not-installed = ">0" }', result("Bert", "error"), False),
        ('outcome = "error"\nhardware = "*h100"', result("Bert", "error"), True),
        ('outcome = "error"', result("Bert", "error", ["logits"]), False),
        ('outcome = "mismatch"\nvalues = "layer.1.bias"', result("Bert", "mismatch", ["layer.*.bias"]), True),
        ('outcome = "error"\nhardware = "cpu"', result("Bert", "error"), False),
    ],
)
def test_what_an_entry_makes_expected(lines, seen, is_expected):
    assert entry(lines).judge(seen, ENVIRONMENT).expected == is_expected


def test_only_the_star_is_special():
    assert fits("a[0](x)?", ["a[0](*)?"]) and not fits("a0", ["a[0]", "a?"])
    assert not fits("a" * 200, ["*a" * 50 + "b"])


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ('outcome = "mismach"', "did you mean 'mismatch'?"),
        ('outcome = "pass"', "an outcome other than pass"),
        ("", r"expect\[0\].outcome: this key is required"),
        ('outcome = "error"\nversion = "5"', "did you mean 'versions'?"),
        ('outcome = "error"\nversions = { torch = "new" }', "no range of versions"),
    ],
)
def test_a_wrong_entry_is_refused(lines, said):
    with pytest.raises(UsageError, match=said):
        entry(lines)


def test_an_update_keeps_comments_and_settles(folder):
    (file := folder / "known.toml").write_text(
        "# Ours.\nschema = 1\n\n# Mended soon.\n"
        '[[expect]]\ncase = "tiny:A/mine/tp2/forward/float32/seed0"\noutcome = "error"\nreason = "a"\n'
        '[expect.versions]\ntorch = "2"\n\n'
        '# All of B.\n[[expect]]\ncase = "tiny:B*"  # wide\noutcome = "error"\nreason = "b"\n\n'
        '[[expect]]\ncase = [\n  "tiny:C/mine/tp2/forward/float32/seed0",\n  # Not in the run.\n'
        '  "tiny:D/mine/tp2/forward/float32/seed0",\n]\noutcome = "error"\nreason = "c"\n'
    )
    hostile = 'a "quote"\n[[expect]]\\'
    results = [
        result("A", "pass"),
        result("B1", "pass"),
        result("B2", "error"),
        result("C", "mismatch", ["loss"], hostile),
    ]
    runs = [Run(folder / "run.json", ENVIRONMENT, results)]
    assert len(update_expectations(str(file), runs, None)) == 5

    text = file.read_text()
    assert all(
        comment in text for comment in ("# Ours.", "# Mended soon.", "# All of B.", "# wide", "# Not in the run.")
    )
    assert [each["reason"] for each in tomllib.loads(text)["expect"]] == ["b", "c", hostile]
    assert all(Expectations.load(str(file)).judge(each, ENVIRONMENT).expected for each in results)
    assert update_expectations(str(file), runs, None) == [f"{file} is up to date"]


def test_an_update_narrows_values_and_tells_hardware_apart(folder):
    def update(*runs):
        update_expectations("known.toml", [Run(folder, *run) for run in runs], "why")
        return [(each.get("values"), each.get("hardware")) for each in tomllib.loads(file.read_text())["expect"]]

    file, on_cpu = folder / "known.toml", ({"device": "cpu", "devices": ["cpu"]}, [result("A", "pass")])
    assert update((ENVIRONMENT, [result("A", "mismatch", ["loss", "logits"])])) == [(["loss", "logits"], None)]
    loss_alone = (ENVIRONMENT, [result("A", "mismatch", ["loss"])])
    assert update(loss_alone) == [(["loss"], None)]
    assert update(loss_alone, on_cpu) == [(["loss"], ["NVIDIA H100"])]


def test_another_exception_does_not_hide_behind_one_that_follows_a_known_mismatch(folder):
    def later(exception):
        return result("A", "mismatch", ["loss", "error"], f"loss differs. Later, rank 1 raised {exception}: no")

    update_expectations("known.toml", [Run(folder, ENVIRONMENT, [later("KeyError")])], "why")
    known = Expectations.load("known.toml")
    assert known.judge(later("KeyError"), ENVIRONMENT).expected
    assert not known.judge(later("IndexError"), ENVIRONMENT).expected


def test_from_a_failure_to_an_expectation_and_back(shardparity, folder):
    def run(split):
        (folder / "mine.py").write_text(f"from splits import {split} as split\n")
        return shardparity(
            "check", "BertForMaskedLM", "--tp", 2, "--parallelizer", "mine:split", *known, "--checks", "forward"
        )

    known = ()
    assert run("labels_dropped").status == 1
    (folder / "run.json").rename(folder / "first.json")
    known = ("--expectations", "known.toml")
    assert shardparity("expect", "first.json", *known, "--reason", "no loss yet").status == 0
    listed = run("labels_dropped")
    assert (listed.result["expected"], listed.result["expectation"]) == (True, "no loss yet")
    assert "1 as expected" in listed.out
    assert run("bias_twice").result["expected"] is False
    mended = run("rows")
    assert (mended.status, "unexpected pass" in mended.out) == (1, True)

    other = shardparity("check", "GPT2Model", "--checks", "forward", *known)
    assert (other.status, "1 entry matches nothing in this run" in other.out) == (0, True)


def test_a_listed_skip_is_expected_under_strict(shardparity, folder):
    (folder / "known.toml").write_text('[[expect]]\ncase = "*/ep2/*"\noutcome = "unsupported"\nreason = "no experts"')
    words = ("check", "BertModel", "--ep", 2, "--checks", "forward", "--strict")
    assert [shardparity(*words, *more).result["expected"] for more in ((), ("--expectations", "known.toml"))] == [
        False,
        True,
    ]


@pytest.mark.parametrize("content", ["[]", "{", json.dumps({"schema": 1, "results": [{}]})])
def test_a_damaged_run_changes_nothing(shardparity, folder, content):
    (folder / "old.json").write_text(content)
    finished = shardparity("expect", "old.json", "--expectations", "known.toml")
    assert (finished.status, "is not a run file" in finished.err, (folder / "known.toml").exists()) == (2, True, False)


def test_updates_at_one_time_lose_no_entry(folder, made_up_run):
    runs = [Run.read(made_up_run(1, {f"case-{number}": {"outcome": "error"}})) for number in range(8)]
    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(lambda run: update_expectations("known.toml", [run], "known"), runs))
    entries = Expectations.load("known.toml").entries
    assert sorted(case for entry in entries for case in entry.case) == [f"case-{number}" for number in range(8)]
