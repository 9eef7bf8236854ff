"""The time and the peak memory of checks on real weights: `real_weights.py [MODEL [FLAG...]]`.

Time is counted in plain AdamW steps of that model on one thread, with 5 rows of 13 tokens. Memory is the sum over all
processes of their proportional share, so that a page which several map counts once. `llama:LAYERS` is a saved Llama of
131M parameters and 45M more for each layer.
"""

import contextlib
import inspect
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil


def save_llama(layers: int, folder: str) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32000, num_hidden_layers=layers, **sizes))
    for weight in model.to(torch.bfloat16).to_empty(device="cpu").parameters():
        weight.data.normal_(1 if weight.ndim == 1 else 0, 0.02)
    model.save_pretrained(folder)


def plain_step(location: str, is_timed: bool) -> None:
    """Prints the parameters, and the seconds of a step."""
    import torch
    import transformers

    torch.set_num_threads(1)
    config = transformers.AutoConfig.from_pretrained(location)
    kind, times = getattr(transformers, config.architectures[0]), [0.0]
    has_a_loss = "labels" in inspect.signature(kind.forward).parameters
    is_timed = is_timed and has_a_loss and kind.main_input_name == "input_ids"
    with contextlib.nullcontext() if is_timed else torch.device("meta"):
        model = kind.from_pretrained(location, dtype=torch.float32).train() if is_timed else kind(config)
    optimizer = torch.optim.AdamW(model.parameters())
    for ids in torch.randint(1000, (6, 5, 13)) if is_timed else ():
        began = time.monotonic()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.monotonic() - began)
    print(json.dumps([model.num_parameters(), statistics.median(times[2:] or times)]))


def estimates(location: str, run_file: str) -> None:
    """Prints each result's estimate, without and with a float64 run."""
    import torch

    from shardparity.cases.case import Case
    from shardparity.catalog.resolve import resolve
    from shardparity.config.plan import Plan
    from shardparity.config.settings import Settings
    from shardparity.workers.memory import needed
    from shardparity.workers.rehearsal import Rehearsal

    spec = resolve(location).specs[0]
    results = json.loads(Path(run_file).read_bytes())["results"]
    cases = [
        Case(spec, Plan(**each["plan"]), each["check"], {}, Settings(parallelizer=each["parallelizer"]))
        for each in results
    ]
    rehearsal = Rehearsal(cases[0])
    for exact in (torch.float32, torch.float64):
        needs = (needed(case, rehearsal.size(case), exact, case.plan.world_size) for case in cases)
        print(f"estimated with {exact}:", *(f"{each / 2**30:.2f}" for each in needs))


def share_of_memory(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def follow(run: psutil.Popen, peaks: list[int]) -> None:
    """Begins a new peak after each result."""
    for line in run.stdout:
        print(line, end="", flush=True)
        peaks += [0] * line.startswith("[")


def measure(location: str, flags: list[str], folder: str) -> None:
    is_timed = not flags or "--checks" not in flags
    plain = [sys.executable, __file__, "plain", location, *["timed"] * is_timed]
    parameters, step = json.loads(subprocess.run(plain, check=True, stdout=subprocess.PIPE).stdout)
    command = [sys.executable, "-m", "shardparity", "check", location, *flags, "--out", f"{folder}/run.json"]
    began, peaks, run = time.monotonic(), [0], psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    threading.Thread(target=follow, args=(run, peaks), daemon=True).start()
    while run.poll() is None:
        held = sum(map(share_of_memory, [run, *run.children(recursive=True)]))
        peaks[-1] = max(peaks[-1], held)
        time.sleep(0.5)
    seconds, peak = time.monotonic() - began, max(peaks)
    # Before and after, since the speed of a shared machine drifts.
    step = (step + json.loads(subprocess.run(plain, check=True, stdout=subprocess.PIPE).stdout)[1]) / 2
    steps = f", or {seconds / step:.0f} plain steps of {step:.2f} s" if step else ""
    print(f"{parameters:,} parameters: {seconds:.0f} s{steps}")
    print(f"at the peak {peak / 2**30:.2f} GiB, or {peak / parameters:.1f} bytes per parameter")
    print("by check, in GiB:", *(f"{each / 2**30:.2f}" for each in peaks[:-1]), flush=True)
    subprocess.run([sys.executable, __file__, "estimates", location, f"{folder}/run.json"], check=True)


if sys.argv[1:2] == ["plain"]:
    plain_step(sys.argv[2], bool(sys.argv[3:]))
elif sys.argv[1:2] == ["estimates"]:
    estimates(*sys.argv[2:])
elif sys.argv[1:2] == ["save"]:
    save_llama(int(sys.argv[2]), sys.argv[3])
else:
    model, *flags = sys.argv[1:] or ["distilbert/distilgpt2", "--pp", "2"]
    with tempfile.TemporaryDirectory() as scratch:
        if model.startswith("llama:"):
            saved = str(Path(scratch, "llama"))
            subprocess.run([sys.executable, __file__, "save", model.partition(":")[2], saved], check=True)
            model = saved
        measure(model, flags, scratch)
