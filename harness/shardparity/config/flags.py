"""The flags that the command line and pytest share. Values stay text until the typed config parses them."""

from typing import Any, NamedTuple


class Flag(NamedTuple):
    name: str
    metavar: str
    """Empty for a switch."""
    help: str
    repeatable: bool = False

    @property
    def spelled(self) -> str:
        return self.name.replace("_", "-")


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


SELECTION_FLAGS = (
    Flag("models", "A,B", "Model types, class names, hub ids, folders or module:function."),
    Flag("profile", "NAME", "quick (the default), full or pretrained."),
    Flag("shard", "I/N", "Run the I-th of N shares of the cases, counting from 1."),
    Flag("durations", "RUN.json", "An earlier run, by whose times the shards are balanced."),
)

COMMON_FLAGS = (
    Flag(
        "parallelizer", "P", "builtin (the default), transformers, torch-tracer, deepspeed, lightning, or module:name."
    ),
    Flag("pp", "N", "Pipeline stages."),
    Flag("tp", "N", "Tensor-parallel ranks."),
    Flag("fsdp", "N", "Sharded data-parallel ranks."),
    Flag("dp", "N", "Replicas."),
    Flag("ep", "N", "Expert-parallel ranks."),
    Flag("cp", "N", "Context-parallel ranks, for your own parallelizer. The same as --axis cp=N."),
    Flag("axis", "NAME=N", "A further mesh axis, for your own parallelizer.", repeatable=True),
    Flag("microbatches", "N", "Micro-batches per batch. The default is one per stage, for a transformers model."),
    Flag("layers_per_stage", "A,B", "Layers on each stage, where -1 shares out the rest."),
    Flag("schedule", "NAME", "For training: gpipe (the default), 1f1b, interleaved or zero-bubble."),
    Flag("embedding_slices", "N", "Compute the embedding in this many slices. With --pp 1, on one device."),
    Flag("embedding_slices_per_stage", "A,B", "Instead, how many of its slices each stage holds."),
    Flag("projection_slices", "N", "Compute the output projection in this many slices."),
    Flag("projection_slices_per_stage", "A,B", "Instead, how many of its slices each stage holds."),
    Flag("inference", "NAME=VALUE", "A setting of the plan that differs for inference.", repeatable=True),
    Flag("training", "NAME=VALUE", "A setting of the training program, as JSON or text.", repeatable=True),
    Flag("option", "NAME=VALUE", "An argument for parallelize, as JSON or text.", repeatable=True),
    Flag("imports", "A,B", "Modules that register models, pipelined classes or policies."),
    Flag("checks", "A,B", "Such as forward, roundtrip, gradients, training, dropout, generate or checkpoint."),
    Flag("skip_calls", "A,B", "Kinds of call that the split is not meant for, such as one-row or inputs_embeds."),
    Flag("length_multiple", "N", "Make only texts whose length N divides."),
    Flag("rows_multiple", "N", "Make only calls whose rows N divides, as a pipeline's schedule may need."),
    Flag("lora", "", "Add a LoRA adapter to the model, with peft."),
    Flag("cover", "", "List the lines of your parallelizer that no call reached."),
    Flag("dtype", "D", "float32 (the default), bfloat16 or float16."),
    Flag("device", "D", "auto (the default), cpu, cuda, cuda:1 and so on."),
    Flag("hardware", "LABEL", "What reports call this machine. The default is the name of its devices."),
    Flag("simulate", "MODULE:ATTR", "A context manager that stands for a device's arithmetic."),
    Flag("traces", "FOLDER", "Write a torch profiler trace there, for each case and rank."),
    Flag("attention", "NAME", "eager or sdpa alone. By default the model's own, and for a tiny one eager as well."),
    Flag("timeout", "SECONDS", "For the ranks' part of each case. The default is 600."),
    Flag("seed", "N", "For weights and inputs. The default is 0."),
    Flag("shrink", "", "Read only the config of a hub id, folder or config.json, and test a tiny model like it."),
    Flag("layers", "N", "Keep a checkpoint's first N layers, and load no others."),
    Flag("memory", "GIB", "The memory that real weights may take. The default is most of what is free."),
    Flag("rank_memory", "GIB", "End a case whose rank holds more. By default, when the machine is about to run out."),
    Flag("trust_remote_code", "", "Run the code that comes with a checkpoint."),
    Flag("trust_pickles", "", "Read a checkpoint whose weights are a pickle, such as pytorch_model.bin."),
    Flag("hub_kernels", "", "Let the split model fetch and run kernels from the Hub. The unsplit one never does."),
    Flag("atol", "X", "Judge by allclose with this absolute tolerance, and not by noise."),
    Flag("rtol", "X", "Judge by allclose with this relative tolerance, and not by noise."),
    Flag("strict", "", "Fail on a skip."),
    Flag("expectations", "FILE", "Known failures: a TOML file, or transformers for the shipped one."),
    Flag("no_diagnosis", "", "Do not run a mismatch again to find the module where it begins."),
    Flag("repro", "FOLDER", "Write a script there for each failure, for a bug report."),
    Flag("config", "FILE", "A TOML or YAML config. The default is shardparity.toml or [tool.shardparity]."),
    Flag("no_config", "", "Read no config file."),
    Flag("set", "KEY=VALUE", "A key of the config, such as recipes, with its whole value as JSON or text.", True),
    Flag("out", "FILE.json", "The run file. The default is a new file in reports/."),
    Flag("resume", "", "Keep the results in --out, or in the newest file in reports/, and run the other cases."),
    Flag("failed_in", "RUN", "Run only the cases that failed in this run file, or in this folder's newest."),
)


def common_flags(*names: str) -> list[Flag]:
    return [flag for flag in COMMON_FLAGS if flag.name in names]
