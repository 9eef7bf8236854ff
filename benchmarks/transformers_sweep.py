"""Runs the transformers adapter over every model type whose config declares a plan, one class a type.

python benchmarks/transformers_sweep.py AXIS CHECKS [further options of `shardparity run`]
"""

import subprocess
import sys

from transformers import CONFIG_MAPPING

from shardparity.catalog.classes import specs_by_type

KINDS = ("tp", "pp", "ep")


def classes_declaring(axis: str) -> list[str]:
    """Every model has a default plan for fsdp, so that axis takes the types that declare any other."""
    kinds = KINDS if axis == "fsdp" else (axis,)
    found = (
        specs[0].class_name
        for model_type, specs in specs_by_type().items()
        if model_type in CONFIG_MAPPING
        and any(getattr(CONFIG_MAPPING[model_type], f"base_model_{kind}_plan", None) for kind in kinds)
    )
    return list(dict.fromkeys(found))


if __name__ == "__main__":
    axis, checks, *others = sys.argv[1:]
    options = ["--parallelizer", "transformers", f"--{axis}", "2", "--checks", checks, *others]
    models = ",".join(classes_declaring(axis))
    sys.exit(subprocess.call([sys.executable, "-m", "shardparity", "run", "--models", models, *options]))
