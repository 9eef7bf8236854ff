"""The audit's verdict on right and wrong training scripts. `tox -e audit` runs the slow ones and the libraries too."""

from importlib.util import find_spec

import pytest

from audits import classifier, first_fault, loop, not_passed, stack

ALONE = {"start": "unsupported", "data": "unsupported"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def audit(shardparity, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(command):
        library = next((word for word in command if word in ("trl", "lightning", "deepspeed")), "torch")
        if not find_spec(library):
            pytest.skip("run: tox -e audit")
        return shardparity("audit", "--out", "run.json", "--", *command)

    return run


def assert_passes(finished, but=""):
    skipped = dict.fromkeys(but.split(), "unsupported")
    assert (finished.status, not_passed(finished.results)) == (0, skipped), finished.out


def assert_fails(finished, stage, said):
    found, message = first_fault(finished.results)
    assert (finished.status, found, said in message) == (1, stage, True), finished.out


@pytest.mark.parametrize(
    "words",
    [
        "fsdp dropout recompute inner-loss",
        slow("tp dropout"),
        slow("ddp"),
        slow("ddp autocast dropout own-entropy"),
        slow("ddp scaler smoothing sgd"),
        slow("ddp late-division"),
        slow("ddp own-clip"),
        slow("ddp compile inner-loss dropout"),
        slow("ddp inductor inner-loss"),
        slow("ddp muon"),
        slow("ddp penalty"),
        slow("ddp zero-redundancy clip-values"),
        slow("ddp short"),
        slow("manual sum penalty"),
        slow("manual late-division"),
        slow("fsdp mixed"),
        slow("fsdp muon"),
        slow("tp autocast"),
        slow("tp split-embedding"),
    ],
)
def test_a_right_loop_passes_every_stage(audit, words):
    assert_passes(audit(loop(words)))


@pytest.mark.parametrize(
    ("words", "stage", "said"),
    [
        slow("ddp no-set-epoch", "data", "has not been told the epoch"),
        slow("ddp penalty undivided-penalty", "objective", "is 2.0 times its coefficient of 0.001"),
        slow("ddp halved", "objective", "multiplied by 0.5"),
    ],
)
def test_what_may_be_a_fault_is_no_pass(audit, words, stage, said):
    assert_passes(finished := audit(loop(words)), but=stage)
    assert said in " ".join(finished.out.split())


@pytest.mark.parametrize(
    ("words", "stage", "said"),
    [
        ("ddp same-data", "data", "rank 0 gets 12 of its 12 samples in the same step as rank 1"),
        ("ddp bypass", "gradients", "calls the module within DDP"),
        ("fsdp shard-norm", "clipping", "each takes the norm of its own part"),
        slow("manual model-seeds", "start", "seed every rank alike"),
        slow("fsdp shards-seeded-alike", "start", "copies of each other"),
        slow("ddp sampler-seeds", "data", "the same seed"),
        slow("ddp short no-set-epoch", "data", "set_epoch"),
        slow("tp split-inputs", "data", "were given different inputs"),
        slow("tp unreduced-output", "forward", "differs from the unsplit model's"),
        slow("tp dropout dropout-seeds", "forward", "seeded alike"),
        slow("ddp mean-of-means", "objective", "the loss is a mean of means"),
        slow("fsdp mean-of-means own-entropy autocast", "objective", "the loss is a mean of means"),
        slow("ddp mean-of-means inner-loss compile", "objective", "the loss is a mean of means"),
        slow("ddp no-replica-factor", "objective", "0.5 times one device's"),
        slow("ddp no-sync", "gradients", "under no_sync()"),
        slow("manual undivided-sum", "gradients", "is 2.0 times the average"),
        slow("manual forgotten-weight", "gradients", "different gradients of head.bias"),
        slow("manual zeros-for-unused", "gradients", "no rank uses unused.weight"),
        slow("ddp doubled-weight", "gradients", "blocks.1.up.weight is 2.0 times as large"),
        slow("ddp zero-each-batch", "gradients", "zero_grad erases 1 of the step's 2"),
        slow("ddp never-zero", "gradients", "still holds the last step's"),
        slow("ddp dropout recompute new-masks", "gradients", "the same dropout masks"),
        slow("manual clip-before-reduce", "clipping", "clip after the all-reduce"),
        slow("ddp clip-each-batch", "clipping", "between micro-batches"),
        slow("ddp scaler clip-scaled", "clipping", "unscale_"),
        slow("ddp element-after-clip", "clipping", "changed after it is clipped"),
        slow("ddp element-in-step", "update", "head.weight"),
        slow("ddp rates-differ", "update", "lr=0.02, and rank 0 with 0.01"),
        slow("ddp new-optimizer", "update", "made anew"),
        slow("fsdp stale-optimizer", "update", "create it after the model is sharded"),
    ],
)
def test_a_fault_in_a_loop_fails_first_at_its_stage(audit, words, stage, said):
    assert_fails(audit(loop(words)), stage, said)


@pytest.mark.parametrize(
    ("words", "skipped"),
    [
        ("mixup", ""),
        slow("clamp", "gradients"),
        slow("sam", "forward objective gradients"),
        slow("half-a-term", "objective"),
        slow("further-term", ""),
        slow("distillation", ""),
        slow("distillation blend", "objective"),
        slow("shared-labels", "data"),
    ],
)
def test_what_may_be_meant_is_no_fault(audit, words, skipped):
    assert_passes(audit(classifier(words)), but=f"{skipped} clipping")


@pytest.mark.slow
def test_batch_norm_on_each_rank_is_reported(audit):
    assert_passes(finished := audit(classifier("batch-norm")), but="clipping")
    assert "batch norm" in finished.out


@pytest.mark.parametrize(
    ("words", "stage", "said"),
    [
        slow("teacher-seeds", "start", "frozen Linear.weight"),
        slow("split-seeds", "data", "split with the same seed"),
        slow("worker-copies", "data", "get_worker_info()"),
        slow("gather", "objective", "multiply the loss by 2"),
        slow("teacher-on-one-rank", "update", "update that model on every rank"),
        slow("state-on-one-rank", "update", "load it on every rank"),
        slow("own-weight", "gradients", "left out of the reduction"),
    ],
)
def test_a_fault_beside_the_model_fails_first_at_its_stage(audit, words, stage, said):
    assert_fails(audit(classifier(words)), stage, said)


def test_one_process_shows_a_fault_of_accumulation(audit):
    finished = audit(loop("plain undivided", ranks=1))
    assert not_passed(finished.results) == ALONE | {"objective": "mismatch"}
    assert "2.0 times one device's: it is not divided by the 2 accumulation steps" in finished.out


@pytest.mark.parametrize(
    "words",
    [
        "trainer",
        slow("trainer autocast recompute"),
        slow("accelerate equal-counts"),
        slow("accelerate equal-counts autocast"),
        slow("trl recompute"),
        slow("lightning equal-counts"),
        slow("lightning equal-counts autocast"),
        slow("deepspeed 0 equal-counts"),
        slow("deepspeed 1 equal-counts"),
        slow("deepspeed 2 equal-counts"),
        slow("deepspeed 3 equal-counts"),
        slow("deepspeed 2 equal-counts autocast"),
    ],
)
def test_a_library_that_is_used_rightly_passes_every_stage(audit, words):
    assert_passes(audit(stack(words)))


@pytest.mark.parametrize(
    ("words", "ranks", "stage", "said"),
    [
        slow("trainer bert", 1, "objective", "4.0 times one device's"),
        slow("trainer mixtral", 2, "objective", "auxiliary loss, weighs 4.0 times"),
        slow("trainer own-tokens", 2, "objective", "each replica takes the mean of its own"),
        slow("accelerate equal-counts sharded-twice", 2, "data", "covers 48 of the 96 samples"),
        slow("accelerate equal-counts divided-twice", 2, "objective", "0.5 times one device's"),
        slow("trl own-tokens", 2, "objective", "each replica takes the mean of its own"),
        slow("lightning", 2, "objective", "a mean of means"),
        slow("lightning equal-counts same-data", 2, "data", "DistributedSampler"),
        slow("deepspeed 1", 2, "objective", "a mean of means"),
        slow("deepspeed 2 equal-counts divided-twice", 2, "objective", "0.5 times one device's"),
        slow("deepspeed 3", 2, "objective", "a mean of means"),
    ],
)
def test_a_fault_under_a_library_fails_first_at_its_stage(audit, words, ranks, stage, said):
    assert_fails(audit(stack(words, ranks)), stage, said)
