"""Reads a model's own `tp_plan` as policies, and corrects it.

Such a plan says which layers are columns and rows. It often omits the whole weights between them, whose gradients
must be summed, and says nothing of fewer key-value heads than ranks. Both are added here.
"""

import re
from collections import defaultdict

from torch import nn

from shardparity.parallelizers.builtin.tensor.policies import ATTENTION_WHOLE_IF, HEAD_COUNTS, INNER, MLP_WHOLE_IF
from shardparity.parallelizers.builtin.tensor.policy import Policy

_ROLES = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "gathered",
    "colwise_rep": "gathered",
    "rowwise_split_input": "scattered",
    "rowwise_rep": "scattered",
    "replicated_with_grad_allreduce": "inner",
}
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")


def own_policies(model: nn.Module) -> dict[nn.Module, Policy]:
    """By the module whose children the plan names. One with a style that is not known here is left out."""
    styles: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for owner in model.modules():
        plan = getattr(owner, "_tp_plan", None)
        for path, _ in owner.named_modules() if isinstance(plan, dict) else ():
            if plan and (style := plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path))) and "*" not in path:
                parent, _, name = path.rpartition(".")
                # Embeddings and heads, which are in no stack, are split by vocabulary.
                if re.search(r"\.\d+\b", parent):
                    styles[owner.get_submodule(parent)][name] = style
    return {module: policy for module, named in styles.items() if (policy := _policy(module, named))}


def _policy(module: nn.Module, styles: dict[str, str]) -> Policy | None:
    if not set(styles.values()) <= _ROLES.keys():
        return None

    def named(role: str) -> tuple[str, ...]:
        return tuple(name for name, style in styles.items() if _ROLES[style] == role)

    column, row = named("column"), named("row")
    if bool(column) != bool(row) or not (column or named("gathered") or named("scattered")):
        return None
    if "o_proj" in row and not any("q" in name for name in column):
        # The heads that it takes come from another module, which nothing says is split.
        return None
    head_size = next((name for name in _HEAD_SIZES if column and isinstance(getattr(module, name, None), int)), None)
    return Policy(
        name="tp_plan",
        column=column,
        row=row,
        gathered=named("gathered"),
        scattered=named("scattered"),
        head_size=head_size,
        whole_if=ATTENTION_WHOLE_IF if head_size else MLP_WHOLE_IF,
        weights=("sinks?",) if head_size else (),
        key_value=tuple(name for name in column if head_size and name in ("k_proj", "v_proj")),
        divide=HEAD_COUNTS if head_size else (),
        inner=tuple(dict.fromkeys((*named("inner"), *INNER))) if column else (),
    )
