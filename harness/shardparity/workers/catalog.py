"""What is asked about models and the machine before any case runs."""

from shardparity.catalog import build, classes, custom, recipes, resolve, tiny
from shardparity.parallelizers.builtin import full_size, listing
from shardparity.workers import environment, memory


class CatalogWorker:
    back_ends = staticmethod(environment.back_ends)
    free_device_bytes = staticmethod(environment.free_device_bytes)
    environment = staticmethod(environment.environment)
    all_specs = staticmethod(resolve.all_specs)
    core_specs = staticmethod(classes.core_specs)
    specs_outside_the_core = staticmethod(classes.specs_outside_the_core)
    checkpoint_reading = staticmethod(resolve.checkpoint_reading)
    function_reading = staticmethod(custom.function_reading)
    resolve = staticmethod(resolve.resolve)
    check_recipes = staticmethod(recipes.check_recipes)
    draws_in_training = staticmethod(build.draws_in_training)
    with_experts = staticmethod(tiny.with_experts)
    fitted = staticmethod(memory.fitted)
    first_layers_remarks = staticmethod(full_size.first_layers_remarks)
    full_size_remarks = staticmethod(full_size.full_size_remarks)
    coverage = staticmethod(listing.coverage)
    policy_roles = staticmethod(listing.policy_roles)
