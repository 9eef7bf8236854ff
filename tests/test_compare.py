"""The verdict, on values whose noise is known."""

import pytest
import torch
from torch import nn

from shardparity import Plan
from shardparity.compare.baseline import take_baseline
from shardparity.compare.noise import nudge
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.padding import padded_positions
from shardparity.compare.precision import comparable
from shardparity.compare.verdict import decide
from shardparity.config.call_kinds import keyed
from shardparity.evidence.weights import holding_of, weigh
from shardparity.results.result import Failure, Outcome
from shardparity.system.errors import UnavailableError

CPU = torch.device("cpu")
NOISE = 1e-6


def noisy(exact, seed):
    return (exact + NOISE * torch.randn(exact.shape, generator=torch.Generator().manual_seed(seed))).float()


def verdict(exact, *twins, atol=None, rtol=None):
    def observe(dtype, nudge_seed):
        tensor = exact if dtype == torch.float64 else noisy(exact, -1 if nudge_seed is None else nudge_seed)
        return Observation({"x": Measured(tensor)}, main="x")

    baseline = take_baseline(observe, torch.float32, atol, rtol)
    return decide([baseline] * len(twins), [Observation({"x": Measured(twin)}) for twin in twins])


@pytest.mark.parametrize("widest", range(8))
def test_the_noise_is_that_of_the_farthest_of_all_nudged_runs(widest):
    exact = torch.ones(4, dtype=torch.float64)

    def observe(dtype, nudge_seed):
        return Observation({"x": Measured((exact + 2**-10 * (nudge_seed == widest)).to(dtype))}, main="x")

    assert take_baseline(observe, torch.float32, None, None, nudges=8).standards["x"].noise == 2**-10


@pytest.mark.parametrize(
    ("ratios_by_call", "is_chance"),
    [
        ([[0.5, 0.7, 3.3]], True),
        ([[0.5, 0.7, 3.3]] * 2 + [[0.5, 0.7, 1]] * 6, True),
        ([[0.5, 0.7, 3.3]] * 3 + [[0.5, 0.7, 1]] * 5, False),
        ([[2, 2.5, 3.3]], False),
        ([[0.5, 0.7, 40]], False),
        ([[0.5, 0.7, 2.9]], False),
        ([[0.5, 0.6, 0.7, 3.3, float("nan")]], False),
    ],
)
def test_only_a_narrow_failure_of_a_few_values_may_be_chance(ratios_by_call, is_chance):
    def observation(ulp):
        calls = {f"call {number}": ratios for number, ratios in enumerate(ratios_by_call)}
        values = {
            keyed(str(at), call): Measured(torch.full((32,), 1 + ratio * ulp if ulp else 1.0))
            for call, ratios in calls.items()
            for at, ratio in enumerate(ratios)
        }
        return Observation(values, main=next(iter(values)), calls=dict.fromkeys(calls, ()))

    baseline = take_baseline(lambda *_: observation(0), torch.bfloat16, None, None)
    assert decide([baseline], [observation(torch.finfo(torch.bfloat16).eps)]).may_be_chance == is_chance


def test_a_verdict_needs_no_ranks_and_changes_no_observation():
    whole = torch.randn(2, 4, 3, 3, dtype=torch.float64)

    def observation(attentions):
        return Observation({"x": Measured(whole.to(attentions)), "attentions": Measured(attentions)}, main="x")

    baseline = take_baseline(lambda dtype, _: observation(whole.to(dtype)), torch.float32, None, None)
    ranks = [observation(heads) for heads in whole.float().chunk(2, 1)]
    hang = Failure(Outcome.TIMEOUT, "no answer")
    assert decide([baseline] * 2, ranks, plan=Plan(tp=2)).outcome == "pass"
    assert decide([baseline] * 2, ranks, "nothing was split", plan=Plan(tp=2)).outcome == "inconclusive"
    assert decide([baseline] * 2, ranks, plan=Plan(tp=2), failure=hang).outcome == "timeout"
    assert decide([baseline] * 2, ranks).wrong == ["attentions"]


@pytest.fixture
def exact():
    return torch.randn(200, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(99))


def test_the_ratio_is_error_over_noise(exact):
    assert verdict(exact, noisy(exact, 5)).ratio == pytest.approx(1, abs=0.25)
    assert verdict(exact, (exact + 8 * NOISE).float()).outcome == "pass"
    failed = verdict(exact, (exact + 12 * NOISE).float())
    assert (failed.outcome, failed.ratio) == ("mismatch", pytest.approx(12, rel=0.02))


def test_one_element_is_not_diluted(exact):
    twin = noisy(exact, 5)
    twin[3, 4] += 100 * NOISE
    judged = verdict(exact, noisy(exact, 6), twin)
    assert [(each.rank, each.position) for each in judged.findings] == [(1, [3, 4])]


@pytest.mark.parametrize("mask", [-1e6, -torch.inf, torch.finfo(torch.float32).min])
def test_masked_scores_neither_hide_a_fault_nor_escape_judgement(exact, mask):
    exact[:, :100] = mask
    twin = noisy(exact, 5)
    assert verdict(exact, twin).outcome == "pass"
    assert verdict(exact, twin + 1e-4).outcome == "mismatch"
    twin[0, 0] = 0
    assert verdict(exact, twin).outcome == "mismatch"


@pytest.mark.parametrize("tolerance", [None, 1.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_never_passes(exact, bad, tolerance):
    twin = noisy(exact, 5)
    twin[7, 8] = bad
    assert verdict(exact, twin, atol=tolerance).findings[0].position == [7, 8]


def test_nan_in_the_reference_is_not_the_parallelizers_fault(exact):
    exact[0, 0] = torch.nan
    with pytest.raises(UnavailableError, match="NaN"):
        verdict(exact, exact.float())


def test_nothing_broadcasts():
    assert verdict(torch.ones(3, 4, dtype=torch.float64), torch.ones(1, 4)).outcome == "mismatch"


def test_a_value_smaller_than_its_noise_is_blind(exact):
    assert verdict(exact * NOISE, noisy(exact * NOISE, 5)).outcome == "inconclusive"


@pytest.mark.parametrize("shift", [0, 1e-6, 1e-5, 1e-4, 1e-3])
def test_allclose_agrees_with_torch(exact, shift):
    plain = noisy(exact, -1)
    twin = plain + shift * noisy(exact.flip(0), 7)
    passed = verdict(exact, twin, atol=1e-4, rtol=1e-5).outcome == "pass"
    assert passed == torch.allclose(twin, plain, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_nudge_is_one_ulp_either_way(dtype):
    layer = nn.Linear(40, 40, dtype=dtype)
    before = layer.weight.detach().clone()
    nudge(layer, 0)
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    assert set((layer.weight.detach().view(bits) - before.view(bits)).unique().tolist()) == {-1, 1}


def test_the_float64_run_stays_wide():
    with comparable(torch.float64, on_draw=lambda: None):
        wide = torch.ones(2, dtype=torch.float64)
        made = (wide.float(), wide.to(torch.float32), wide.softmax(0, dtype=torch.float32), torch.ones(2))
    assert {tensor.dtype for tensor in made} == {torch.float64}
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_draws_are_the_same_in_every_dtype(dtype):
    torch.manual_seed(0)
    expected = torch.randn(32), torch.rand(32)
    torch.manual_seed(0)
    with comparable(dtype, on_draw=lambda: None):
        drawn = torch.randn(32, dtype=dtype), torch.rand_like(torch.empty(32, dtype=dtype))
    torch.testing.assert_close(drawn, [tensor.to(dtype) for tensor in expected], atol=0, rtol=0)


def test_padding_is_only_what_every_fitting_mask_calls_padding():
    ids, mask = torch.zeros(1, 3, dtype=torch.long), torch.tensor([[1, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": mask}
    assert padded_positions(torch.zeros(1, 3, 8), inputs, False).flatten().tolist() == [False, True, True]
    assert padded_positions(torch.zeros(1, 3), inputs, False) is None
    assert padded_positions(torch.zeros(1, 3, 8), inputs | {"decoder_input_ids": ids}, False) is None


def holding(*matrices):
    return holding_of(nn.ParameterList(matrix.clone() for matrix in matrices))


A, B = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("ranks", [[(A.half(), B.half())] * 2, [(A, B), (A * 2, B / 2)], [(A,), (A,)]])
def test_a_cast_a_rescaling_or_a_loss_is_not_a_split(ranks):
    assert "nothing was split" in weigh(Plan(tp=2), holding(A, B), [holding(*rank) for rank in ranks])[1]


@pytest.mark.parametrize(
    ("ranks", "unproven"),
    [
        ([(A[:4],), (A[4:],), (B[:4],), (B[4:],)], None),
        ([(A,), (A,), (B,), (B,)], "tp"),
        ([(A[:4], B[:4]), (A[4:], B[4:])] * 2, "pp"),
    ],
)
def test_each_axis_needs_its_own_evidence(ranks, unproven):
    _, doubt = weigh(Plan(pp=2, tp=2), holding(A, B), [holding(*rank) for rank in ranks])
    assert doubt is None if unproven is None else f"along {unproven}" in doubt
