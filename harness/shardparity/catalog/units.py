"""Finds the modules that own a model's weights, and which of them are its layers."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Units:
    modules: dict[str, nn.Module]
    layers: frozenset[str]
    """The repeated blocks, which `layers_per_stage` counts."""

    @property
    def layer_modules(self) -> list[nn.Module]:
        return [module for name, module in self.modules.items() if name in self.layers]


def find_units(model: nn.Module) -> Units:
    """Each block of a stack is a unit, and so is every largest module that holds weights but no stack."""
    has_lists = any(_is_a_list(module) and _has_weights(module) for module in model.modules())
    is_stack = _is_a_list if has_lists else lambda module: isinstance(module, nn.Sequential)
    modules: dict[int, tuple[str, nn.Module]] = {}
    stacks: list[list[str]] = []

    def visit(parent: nn.Module, prefix: str) -> None:
        blocks = []
        for name, child in parent.named_children():
            if not _has_weights(child):
                continue
            is_block = is_stack(parent)
            holds_stack = any(is_stack(inner) and _has_weights(inner) for inner in child.modules())
            if isinstance(child, nn.ModuleList | nn.ModuleDict) or (holds_stack and not is_block):
                visit(child, f"{prefix}{name}.")
            elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
                unit, _ = modules.setdefault(id(child), (prefix + name, child))
                blocks += [unit] if is_block else []
        stacks.append(blocks)

    visit(model, "")
    by_name = dict(modules.values())
    # Beside attention blocks, a stack of convolutions or norms is not what anyone means by layers.
    attending = [stack for stack in stacks if any(_attends(by_name[name]) for name in stack)]
    return Units(by_name, frozenset(name for stack in attending or stacks for name in stack))


def _is_a_list(module: nn.Module) -> bool:
    """Models that are written to be pipelined number their layers in a dict, so that names outlive a cut."""
    return isinstance(module, nn.ModuleList) or (isinstance(module, nn.ModuleDict) and all(map(str.isdecimal, module)))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _attends(block: nn.Module) -> bool:
    return any(word in type(module).__name__ for module in block.modules() for word in ("Attention", "Attn"))


def freeze(model: nn.Module, with_embeddings: bool = False) -> bool:
    """The middle layer, which gradients must still pass through. Says whether anything was frozen."""
    layers = find_units(model).layer_modules
    modules = [layers[len(layers) // 2]] if len(layers) > 1 else []
    # As in prompt tuning, where the model is given embeddings and its own tables go unused.
    modules += [module for module in model.modules() if with_embeddings and isinstance(module, nn.Embedding)]
    trainable = {weight for weight in model.parameters() if weight.requires_grad}
    chosen = trainable & {weight for module in modules for weight in module.parameters()}
    for weight in chosen if chosen < trainable else ():
        weight.requires_grad_(False)
    return bool(chosen) and chosen < trainable
