"""Prints the core classes, for `--models`: python benchmarks/core_classes.py all|one-a-family"""

import sys

from shardparity.catalog.classes import core_specs
from shardparity.run.matrix import representatives

if __name__ == "__main__":
    specs = core_specs()
    chosen = {"all": specs, "one-a-family": representatives(specs, 1)}[sys.argv[1]]
    print(",".join(spec.class_name for spec in chosen))
