"""The assertion, the parametrization and the mixin, with objects that no rank could import."""

import subprocess
import sys
import unittest

import pytest
import torch
from torch import nn

import splits
from shardparity import ParityMixin, Plan, UsageError, assert_parity, parametrize_with_cases

TWICE = 2


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, states):
        return self.head(self.body(states).tanh())


def biased(model, mesh):
    return splits.rows(model, mesh, biases=TWICE)


def test_a_model_in_hand_is_tested_and_left_as_it_is():
    model, settings = Scorer(), {"inputs": {"states": torch.randn(5, 8)}, "checks": "forward"}
    assert_parity(model, splits.scorer, Plan(tp=2), **settings)
    with pytest.raises(AssertionError, match="first wrong output is that of head") as failure:
        assert_parity(model, lambda model, mesh: splits.scorer(model, mesh, scale=TWICE), {"tp": 2}, **settings)
    assert "repeat with" not in str(failure.value)
    assert (type(model.body), model.training) == (nn.Linear, True)


def test_skips_alone_prove_nothing():
    with pytest.raises(AssertionError, match="nothing was proven\nunsupported: only even"):
        assert_parity("BertModel", splits.Declining(), {"tp": 2})


def test_a_check_that_is_asked_for_must_run():
    with pytest.raises(AssertionError, match="roundtrip needs deparallelize"):
        assert_parity("BertModel", splits.rows, {"tp": 2}, checks="forward,roundtrip")


@pytest.mark.parametrize(
    ("arguments", "settings", "said"),
    [
        ([Scorer()], {}, "inputs cannot be made"),
        ([3], {}, "is no model"),
        (["bert"], {"inputs": {}}, "already built"),
        (["bert"], {"check": "forward"}, "did you mean 'checks'?"),
    ],
)
def test_a_wrong_call_is_refused(arguments, settings, said):
    with pytest.raises(UsageError, match=said):
        assert_parity(*arguments, **settings)


def test_the_parametrization():
    mark = parametrize_with_cases("BertModel", biased, [{"tp": 2}], checks="forward,roundtrip", diagnosis=False)
    forward, roundtrip = mark.args[1]
    assert repr(forward) == "BertModel-tp2-forward"
    with pytest.raises(AssertionError, match="mismatch"):
        forward()
    with pytest.raises(unittest.SkipTest, match="needs deparallelize"):
        roundtrip()


def test_the_mixin():
    class Right(ParityMixin, unittest.TestCase):
        models, parallelizer, plans = ("BertModel", "BertForMaskedLM"), splits.rows, Plan(tp=2)
        settings = {"checks": "forward", "diagnosis": False}  # noqa: RUF012

    class Wrong(Right):
        models, parallelizer = "BertModel", biased

    outcomes = [
        unittest.defaultTestLoader.loadTestsFromTestCase(each).run(unittest.TestResult()) for each in (Right, Wrong)
    ]
    assert [(each.testsRun, len(each.failures), len(each.errors)) for each in outcomes] == [(2, 0, 0), (1, 1, 0)]


def test_a_script_without_a_main_guard_runs_once_and_ends(folder):
    (folder / "script.py").write_text(
        "import shardparity, torch\n"
        "print('started')\n"
        "def ddp(model, mesh): return torch.nn.parallel.DistributedDataParallel(model)\n"
        "shardparity.parametrize_with_cases('GPT2Model', ddp, {'dp': 2}, checks='forward').args[1][0]()\n"
    )
    finished = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert (finished.returncode, finished.stdout) == (0, "started\n"), finished.stderr
