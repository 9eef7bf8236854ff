"""The classes that run in other processes. The main process knows them by these handles, and so imports no torch."""

from typing import TYPE_CHECKING

from shardparity.processes.remote import Remote

if TYPE_CHECKING:
    from shardparity.workers.catalog import CatalogWorker
    from shardparity.workers.parallelizer import ParallelizerWorker
    from shardparity.workers.rank import RankWorker
    from shardparity.workers.reference import ReferenceWorker

CATALOG: "Remote[CatalogWorker]" = Remote("shardparity.workers.catalog:CatalogWorker")
PARALLELIZER: "Remote[ParallelizerWorker]" = Remote("shardparity.workers.parallelizer:ParallelizerWorker")
RANK: "Remote[RankWorker]" = Remote("shardparity.workers.rank:RankWorker")
REFERENCE: "Remote[ReferenceWorker]" = Remote("shardparity.workers.reference:ReferenceWorker")
