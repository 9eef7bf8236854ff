"""Commands that launch the scripts of tests/scripts."""

import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"
STAGES = ("start", "data", "forward", "objective", "gradients", "clipping", "update")


def torchrun(ranks=2):
    launch = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks))
    return [sys.executable, "-m", "torch.distributed.run", *launch] if ranks > 1 else [sys.executable]


def loop(words, ranks=2):
    return [*torchrun(ranks), str(SCRIPTS / "loop.py"), *words.split()]


def classifier(words):
    return [sys.executable, str(SCRIPTS / "classifier.py"), *words.split()]


def stack(words, ranks=2):
    """Lightning starts its own ranks."""
    return [*torchrun(1 if words.startswith("lightning") else ranks), str(SCRIPTS / "stacks.py"), *words.split()]


def not_passed(results):
    assert [result["check"] for result in results] == list(STAGES)
    return {result["check"]: result["outcome"] for result in results if result["outcome"] != "pass"}


def first_fault(results):
    return next(((each["check"], each["message"]) for each in results if each["outcome"] == "mismatch"), ("", ""))
