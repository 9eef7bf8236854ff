"""Environment variables as sources of results. A run file has their names and digests, and never a value."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from shardparity.system.secrets import is_secret_name, without_login

PREFIX = "$"
# Libraries read these as they load, or in C, where no read can be seen.
_FAMILIES = (
    "TORCH_ TORCHDYNAMO_ TORCHINDUCTOR_ PYTORCH_ ATEN_ TRANSFORMERS_ ACCELERATE_ TRITON_ XLA_ "
    "NCCL_ HCCL_ CUBLAS CUDNN_ NVIDIA_TF32_ ONEDNN_ DNNL_ MKL_"
)
OF_LIBRARIES = tuple(f"{PREFIX}{family}*" for family in _FAMILIES.split())
# A job that is requeued gets others.
_OF_THE_LAUNCH = re.compile(
    r"(MASTER|SLURM|TORCHELASTIC|PYTEST)_.*|(LOCAL_|GROUP_)?RANK|TMPDIR|\w+_(VISIBLE_DEVICES|CACHE_DIR)"
)


def is_of_the_launch(name: str) -> bool:
    return bool(_OF_THE_LAUNCH.fullmatch(name))


def is_a_secret(source: str, environment: Mapping[str, str]) -> bool:
    """A digest lets a weak secret be guessed. So it has none, and what rests on it is never known to be unchanged."""
    return (name := source.removeprefix(PREFIX)) in environment and is_secret_name(name)


def values_of(source: str, environment: Mapping[str, str]) -> dict[str, str]:
    """`$NAME`, or `$FAMILY*`."""
    names = (name for name in sorted(environment) if fnmatchcase(PREFIX + name, source) and not is_of_the_launch(name))
    return {name: "" if is_secret_name(name) else without_login(environment[name]) for name in names}
