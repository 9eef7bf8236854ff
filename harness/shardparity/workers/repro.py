"""Writes a script that shows a failure: with torch and transformers alone where it can, and else by the harness."""

import copy
import shutil
import textwrap
from pathlib import Path
from string import Template
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from shardparity import compat
from shardparity.cases.case import Case
from shardparity.catalog.determinism import for_training, without_router_loss
from shardparity.inputs.batch import Arguments
from shardparity.inputs.derived import prompts
from shardparity.results.result import Result
from shardparity.system.files import fixture_path, write_atomically, writing
from shardparity.tensors.mesh import replica_of
from shardparity.workers import staging
from shardparity.workers.reference_runs import Reference

_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "float16": 0.02}
_REPEATED = (
    "imports dtype device attention extra_outputs skip_calls seed timeout hub_kernels atol rtol training samples "
    "own_models shrink layers trust_remote_code trust_pickles recipes lora length_multiple rows_multiple"
)


def write(reference: Reference, case: Case, result: Result, code: str | None, folder: Path) -> str:
    found, is_saving = f"{result.outcome}: {result.message}", any("save_pretrained" in name for name in result.wrong)
    is_plain = isinstance(reference.model, PreTrainedModel) and hasattr(transformers, type(reference.model).__name__)
    is_plain &= not case.settings.hub_kernels
    # The plain script makes the usual calls alone.
    usual = reference.runs(case).baselines[0].observation.calls
    is_plain &= any(not usual.get(each.call) for each in result.findings) or "--skip-calls" not in result.message
    with writing(f"to {folder}", "change --repro"):
        if code and is_plain and case.plan.degrees and (is_saving or case.traits.has_script):
            text = _standalone(case, reference, code, found, folder)
        else:
            text = _template("harness").substitute(found=repr(found), arguments=_arguments(case))
        write_atomically(folder / "repro.py", text.encode())
    return str(folder / "repro.py")


def _standalone(case: Case, reference: Reference, code: str, found: str, folder: Path) -> str:
    trains, plan = case.traits.trains and case.traits.has_script, case.plan
    model: Any = for_training(copy.deepcopy(reference.model)) if trains else reference.model
    folder.mkdir(parents=True, exist_ok=True)
    model.save_pretrained(folder / "model")
    torch.save([_batches(case, reference, replica) for replica in range(plan.replicas)], folder / "inputs.pt")
    if reference.device.type != "cpu":
        shutil.copyfile(staging.__file__, folder / "staging.py")
    values = {
        "ranks": plan.world_size,
        "found": found,
        "degrees": plan.degrees,
        "tolerance": _TOLERANCES[case.settings.dtype],
        "attention": compat.attention_implementation(model),
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        "trains": trains,
        "device": case.settings.device if ":" in case.settings.device else reference.device.type,
        "replica_of_rank": [replica_of(plan, rank) for rank in range(plan.world_size)],
    }
    name = type(model).__name__
    return _template("main").substitute(
        {key: repr(value) for key, value in values.items()},
        model_class=name,
        dtype=case.settings.dtype,
        split=textwrap.indent(code, "    "),
        observe=_template(case.check).substitute(model_class=name),
    )


def _batches(case: Case, reference: Reference, replica: int) -> list[Arguments]:
    own = reference.batch.dealt(replica, case.plan.replicas)
    if case.traits.trains and case.traits.has_script:
        return [batch.dealt(replica, case.plan.replicas).labelled for batch in reference.runs(case).stream[:3]]
    if case.traits.needs_model == "decoder":
        return [
            prompts(own.inputs, getattr(reference.model.config, "pad_token_id", None) or 0)
            | without_router_loss(reference.model)
        ]
    extras = {"output_hidden_states": True} if case.settings.extra_outputs else {}
    return [own.labelled, own.rolled(1).labelled | extras]


def _arguments(case: Case) -> str:
    spec, settings = case.spec, case.settings
    others = settings.model_dump(mode="json", include=set(_REPEATED.split()), exclude_unset=True)
    others |= {"checks": case.check, **({"options": case.options} if case.options else {})}
    plan = case.plan.model_dump(mode="json", exclude_unset=True)
    first = [spec.location or spec.class_name, settings.parallelizer, plan]
    others |= {"class_name": spec.class_name} if spec.has_a_config else {}
    return ", ".join([*map(repr, first), *(f"{name}={value!r}" for name, value in others.items())])


def _template(name: str) -> Template:
    return Template(fixture_path(f"repro/{name}.txt").read_text(encoding="utf-8"))
