"""Whatever the code under test does ends as one result, and the next case is none the worse."""

import dataclasses
import random

import psutil
import pytest

from shardparity import Plan
from shardparity.config.settings import Settings
from shardparity.processes import local
from shardparity.processes.postmortem import Fate, explain
from shardparity.processes.remote import Raised
from shardparity.results.result import Outcome
from shardparity.run import runner
from shardparity.run.session import Session


@pytest.fixture
def unruly(shardparity):
    def run(split, *more):
        models = ("--models", "BertModel,BertForMaskedLM", "--checks", "forward")
        first, second = shardparity("run", *models, "--tp", 2, "--parallelizer", f"unruly:{split}", *more).results
        assert second["outcome"] == "pass"
        return first, second

    return run


@pytest.mark.parametrize(
    ("split", "cause", "shown"),
    [
        ("raising", "rank 1 raised KeyboardInterrupt", "last words"),
        ("exiting", "rank 1 exited with status 3; rank 0 then lost the connection", "last words"),
        ("segfaulting", "rank 1 was killed by SIGSEGV; rank 0 then lost the connection", "in segfaulting"),
        ("crashing_behind_a_skip", "rank 1 was killed by SIGSEGV", "in segfaulting"),
        ("BrokenOnce", "rank 1 raised RuntimeError: loading it failed", "in __init__"),
        ("killed", "rank 1 was killed by SIGKILL; rank 0 then lost the connection", ""),
    ],
)
def test_a_rank_that_ends_is_named_and_its_echoes_are_not(unruly, split, cause, shown):
    result, _ = unruly(split)
    assert (result["outcome"], result["message"][: len(cause)]) == ("error", cause)
    assert shown in result["details"]
    assert "by peer" not in result["details"]


@pytest.mark.parametrize(
    ("split", "standings"),
    [
        ("spinning", ["rank 1 stood in spinning", "rank 0 stood in all_reduce"]),
        ("in_another_collective", ["rank 0 stood in all_reduce", "rank 1 stood in recv"]),
        ("flooding", ["rank 1 stood in flooding", "rank 0 stood in all_reduce"]),
    ],
)
def test_a_hang_shows_every_stack_and_first_the_rank_that_holds_the_others_up(unruly, split, standings):
    result, _ = unruly(split, "--timeout", 3)
    assert (result["outcome"], "raise --timeout" in result["message"]) == ("timeout", True)
    assert [
        part[: len(start)] for part, start in zip(result["message"].split("; ")[1:], standings, strict=True)
    ] == standings
    assert result["details"].count("innermost call first") == 2
    assert ("had printed over" in result["message"]) == (split == "flooding")
    assert len(result["details"]) < 10_000


def test_a_rank_that_is_frozen(unruly):
    assert "rank 1 did not answer" in unruly("frozen", "--timeout", 3)[0]["message"]


def test_a_hang_before_any_rank_starts_keeps_to_the_timeout(unruly):
    result, _ = unruly("SlowToDecline", "--timeout", 3)
    assert (result["outcome"], "stood in declines" in result["message"]) == ("timeout", True)


@pytest.mark.parametrize("split", ["talkative", "forking"])
def test_a_right_split_passes_whatever_else_it_does(unruly, split):
    assert unruly(split)[0]["outcome"] == "pass"


def test_a_rank_that_eats_memory_is_stopped_at_its_limit(unruly):
    result, _ = unruly("eating", "--rank-memory", 1)
    assert (result["outcome"], "in eating" in result["details"]) == ("error", True)
    assert result["message"].startswith("rank 1 was stopped for holding")
    assert "--rank-memory 1" in result["command"]


def test_what_a_rank_starts_counts_towards_its_memory(unruly):
    assert "rank 1 was stopped for holding" in unruly("eating_in_a_child", "--rank-memory", 1)[0]["message"]


def test_a_parallelizer_that_hangs_as_it_is_made_is_refused(shardparity, monkeypatch):
    monkeypatch.setattr(runner, "IMPORT_SECONDS", 1)
    run = shardparity("check", "BertModel", "--parallelizer", "unruly:NeverMade", "--timeout", 1)
    assert (run.status, "stood in __init__" in run.err) == (2, True)


def test_without_a_limit_it_is_stopped_before_the_machine_runs_out(unruly, monkeypatch):
    """On a machine that is made to look 1.5 GiB from full."""

    def held():
        return max(child.memory_info().rss for child in psutil.Process().children(recursive=True))

    monkeypatch.setattr(local, "free_memory", lambda with_swap: 1.5 * 2**30 - held())
    assert "as the machine ran out" in unruly("eating", "--rank-memory", 8)[0]["message"]


def test_global_state_that_a_parallelizer_leaves_alters_no_later_result(unruly):
    (meddled, after), (_, clean) = unruly("meddling"), unruly("forking")
    assert meddled["outcome"] != "pass"
    assert (after["error"], after["noise"]) == (clean["error"], clean["noise"])


def test_many_ranks_that_fare_alike_are_one_remark():
    lost = Raised("RuntimeError: Connection closed by peer", "an echo", 1.0, None)
    fates = [Fate(f"rank {rank}", True, lost) for rank in range(7)]
    fates.append(Fate("rank 7", True, dataclasses.replace(lost, summary="ValueError", traceback="the cause", time=2.0)))
    error = explain(fates, 1)
    assert str(error) == "rank 7 raised ValueError; rank 0, rank 1, rank 2 and 4 more then lost the connection"
    assert error.details == "rank 7: the cause"


@pytest.mark.parametrize("skipped", [("varied",), pytest.param((), marks=pytest.mark.slow)])
def test_the_same_seed_gives_the_same_results_in_any_order(folder, skipped):
    """Reformer draws random numbers, and BERT's classifier writes into its config."""
    models, checks = ("BertForSequenceClassification", "ReformerModel"), ("forward", "gradients")
    with Session(Settings(models=models, checks=checks, seed=7, skip_calls=skipped)) as session:
        cases = session.select().cases
        cases += [dataclasses.replace(case, plan=Plan(tp=2)) for case in cases]
        first = {case.id: session.run(case) for case in cases}
    assert {result.outcome for result in first.values()} == {Outcome.PASS}
    random.Random(0).shuffle(cases)
    with Session(cases[0].settings) as session:
        for case in cases:
            results = (first[case.id], session.run(case))
            one, other = (result.model_dump(exclude={"seconds", "cost"}) for result in results)
            assert one == other


@pytest.mark.slow
def test_looking_ahead_changes_no_result_even_if_it_kills_a_worker(folder):
    with Session(Settings(models=("BertModel", "GPT2Model", "T5Model"), checks=("forward",))) as session:
        cases = session.select().cases
        plain = [session.run(case) for case in cases]
        session.look_ahead(cases)
        ahead = [session.run(cases[0])]
        (worker := session._runner._ranks._workers[0]).kill()
        worker.process.join()
        ahead += map(session.run, cases[1:])
    assert [(each.outcome, each.error) for each in ahead] == [("pass", each.error) for each in plain]
