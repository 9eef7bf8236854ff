"""Your own stages under a schedule of torch.distributed.pipelining.

shardparity check plain_module:build --pp 2 --parallelizer own_schedule:pipeline
"""

from plain_module import build
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from shardparity import Scheduled, assert_parity


def cut(model, mesh):
    layers = [model.embed, *model.blocks.values(), model.head]
    rank, count = mesh.get_local_rank("pp"), mesh["pp"].size()
    return nn.Sequential(*layers[len(layers) * rank // count : len(layers) * (rank + 1) // count])


def schedule(module, mesh, microbatches, loss_fn):
    group, device = mesh.get_group("pp"), next(module.parameters()).device
    return Schedule1F1B(PipelineStage(module, group.rank(), group.size(), device, group=group), microbatches, loss_fn)


pipeline = Scheduled(cut, schedule)

if __name__ == "__main__":
    assert_parity(build, pipeline, {"pp": 2}, checks="forward,gradients,training,checkpoint")
