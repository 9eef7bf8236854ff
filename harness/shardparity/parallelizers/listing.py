"""What `shardparity list` asks about the built-in parallelizer."""

from shardparity.catalog.build import skeleton
from shardparity.core.coverage import TensorCoverage
from shardparity.core.errors import UsageError, one_line
from shardparity.core.importing import import_user_module
from shardparity.core.spec import ModelSpec
from shardparity.parallelizers.builtin.tensor.coverage import coverage_of
from shardparity.parallelizers.builtin.tensor.lookup import available_policies


def tensor_coverage(specs: list[ModelSpec], imports: tuple[str, ...]) -> TensorCoverage | str:
    """Of a family: the class whose rank holds most, with what stays whole in any class. Or why it is not known."""
    for name in imports:
        import_user_module(name)
    try:
        models = [skeleton(spec) for spec in specs]
    except UsageError:
        raise
    except Exception as error:
        return f"the model cannot be built ({one_line(error, 100)})"
    every = [coverage_of(model) for model in models]
    whole: dict[str, dict[str, None]] = {}
    for coverage, model in zip(every, models, strict=True):
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        for reason, paths in coverage.whole.items():
            whole.setdefault(reason, {}).update(dict.fromkeys(path.removeprefix(prefix) for path in paths))
    return TensorCoverage(
        policies=tuple(dict.fromkeys(name for coverage in every for name in coverage.policies)),
        sizes=tuple(size for size in every[0].sizes if all(size in coverage.sizes for coverage in every)),
        share=max((coverage.share for coverage in every if coverage.share), default=None),
        whole={reason: list(paths) for reason, paths in whole.items()},
    )


def policy_roles(imports: tuple[str, ...]) -> list[tuple[str, dict[str, tuple[str, ...]]]]:
    for name in imports:
        import_user_module(name)
    return [(policy.name, policy.roles) for policy in available_policies()]
