"""A peft model, and ways to split and save it."""

from importlib import import_module

import torch

import own_stacks  # noqa: F401  It puts the examples on the path.

lora = import_module("lora")

build, split = lora.build, lora.split


def with_inputs():
    ids = torch.randint(101, (5, 12))
    return build(), {"input_ids": ids, "labels": ids}


class SavesItsOwnPart:
    def parallelize(self, model, context):
        return split(model, context.mesh)

    def save_pretrained(self, model, folder, context):
        """Each rank's part of a matrix is repeated to fill it."""

        def filled(each):
            own = getattr(each, "_local_tensor", each)
            return own.repeat(*(whole // part for whole, part in zip(each.shape, own.shape, strict=True)))

        state = {name: filled(each) for name, each in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=state, is_main_process=context.mesh.get_rank() == 0)
