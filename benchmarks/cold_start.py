"""A first check, against importing torch and the model's class: python benchmarks/cold_start.py"""

import statistics
import subprocess
import sys
import tempfile
import time

COMMANDS = {
    "import": ["-c", "import torch; from transformers import BertForMaskedLM"],
    "check": ["-m", "shardparity", "check", "BertForMaskedLM", "--pp", "2"],
}
ROUNDS = 3


def seconds(words: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
        return time.monotonic() - began


if __name__ == "__main__":
    rounds = [[seconds(words) for words in COMMANDS.values()] for _ in range(ROUNDS)]
    importing, checking = map(statistics.median, zip(*rounds, strict=True))
    print(f"import {importing:.1f} s, check {checking:.1f} s, ratio: {checking / importing:.2f}")
