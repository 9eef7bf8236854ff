"""False alarms of the audit: right scripts over ten seeds, in float32 and under bfloat16 autocast."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

LOOP = Path(__file__).parents[1] / "tests/scripts/loop.py"
SCRIPTS = ("ddp dropout", "fsdp dropout recompute inner-loss", "tp dropout")
LAUNCH = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")


def audit(words: str, seed: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.json")
        command = [sys.executable, "-m", "shardparity", "audit", "--out", out, "--", sys.executable, *LAUNCH, LOOP]
        variables = os.environ | {"SEED": str(seed), "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*command, *words.split()], env=variables, capture_output=True)
        return json.loads(out.read_text())["results"]


for script in sys.argv[1:] or SCRIPTS:
    for precision in ("", " autocast"):
        results = [result for seed in range(10) for result in audit(script + precision, seed)]
        worst = max((each for each in results if each["ratio"]), key=lambda each: each["ratio"] / each["limit"])
        outcomes = dict(Counter(each["outcome"] for each in results))
        print(f"{script}{precision}: {outcomes}; {worst['check']} {worst['ratio']:.1f} of {worst['limit']}", flush=True)
