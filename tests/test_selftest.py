"""The whole selftest takes minutes. These are a few of its faults, and the ways in which it must itself fail."""

import pytest

from shardparity.selftest import report
from shardparity.selftest.faults import full_name, planted_faults
from shardparity.system.importing import load_attribute


def with_usual_calls(fault):
    """A fault goes through every check until one catches it, which takes minutes with the varied calls."""
    return fault.model_copy(update={"settings": fault.settings | {"skip_calls": "varied"}})


def test_every_fault_and_host_exists():
    faults = planted_faults()
    assert (len(faults), sum(bool(fault.report) for fault in faults)) == (41, 29)
    assert all(callable(load_attribute(full_name(name))) for each in faults for name in (each.planted, each.host.right))


def test_faults_are_caught_and_named(shardparity, monkeypatch):
    monkeypatch.setattr(report, "planted_faults", lambda names: list(map(with_usual_calls, planted_faults(names))))
    finished = shardparity("selftest", "layer-skipped", "routing-gradients-stay-local", "hooks-stay-behind")
    assert finished.status == 0
    assert "caught 3 of 3, and named the right module or parameter for 3 of the 3" in finished.out
    assert "forward test caught 1" in finished.out


def test_a_fault_below_the_noise_is_reported_and_excused(shardparity, monkeypatch):
    monkeypatch.setattr(report, "planted_faults", lambda names: list(map(with_usual_calls, planted_faults(names))))
    finished = shardparity("selftest", "tanh-gelu", "--dtype", "bf16")
    assert (finished.status, "caught 0 of 1" in finished.out) == (0, True)


@pytest.mark.parametrize(
    ("planted", "right", "said"),
    [
        ("encoder:split", "encoder:split", "missed"),
        ("decoder:split", "encoder:split", "broken"),
        ("encoder:tanh_gelu", "encoder:tanh_gelu", "false alarm"),
    ],
)
def test_a_miss_and_a_false_alarm_fail_it(shardparity, monkeypatch, planted, right, said):
    (fault,) = planted_faults(["tanh-gelu"])
    fault = fault.model_copy(update={"planted": planted, "host": fault.host.model_copy(update={"right": right})})
    monkeypatch.setattr(report, "planted_faults", lambda _: [with_usual_calls(fault)])
    finished = shardparity("selftest")
    assert (finished.status, said in finished.out) == (1, True)


def test_an_unknown_fault_is_refused(shardparity):
    assert "did you mean 'tanh-gelu'?" in shardparity("selftest", "tanh_gelu").err
