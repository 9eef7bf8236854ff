"""The whole audit of three steps of distilgpt2 on two ranks, against the script's own time to get that far."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, ROWS, TOKENS = 3, 4, 64


def train(log: str) -> None:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 5e-5)
    torch.manual_seed(dist.get_rank())
    for ids in torch.randint(model.config.vocab_size, (STEPS, ROWS, TOKENS)):
        loss = wrapped(ids, labels=ids, use_cache=False).loss
        loss.backward()
        with Path(f"{log}-{dist.get_rank()}").open("a") as file:
            print(loss.item().hex(), file=file)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


def timed(log: Path, *before: str) -> tuple[float, list[str]]:
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    began = time.monotonic()
    command = [*before, sys.executable, *launch, __file__, str(log)]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, stderr=subprocess.DEVNULL)
    return time.monotonic() - began, [Path(f"{log}-{rank}").read_text() for rank in range(2)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        timed(folder / "download")
        alone, losses = timed(folder / "alone")
        audit = (sys.executable, "-m", "shardparity", "audit", "--strict", "--out", f"{name}/run.json", "--")
        audited, recorded = timed(folder / "audited", *audit)
    print(f"the script {alone:.1f} s, the audit {audited:.1f} s: {audited / alone:.2f} times")
    print(f"the losses are {'bit-equal' if losses == recorded else 'different'}")


if __name__ == "__main__":
    train(sys.argv[1]) if len(sys.argv) > 1 else main()
