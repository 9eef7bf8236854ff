"""YAML as a config: plain values, no repeated key, and limits that aliases cannot get around."""

from typing import Any

import yaml

from shardparity.system.errors import UsageError
from shardparity.system.files import MAX_NESTING, remedy, require_shallow, too_deep

MAX_VALUES = 20_000


def parse_yaml(text: str, source: str) -> Any:
    try:
        document = _StrictLoader(text, source).get_single_data()
    except UsageError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{source} is not valid YAML: {error.problem} (line {line}); {remedy(text)}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} cannot be parsed: {str(error).splitlines()[0]}; correct the file") from None
    require_shallow(document, source)
    return document


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._source, self._depth, self._values = source, 0, 0
        self._sizes: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts for all that it stands for."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        if self._depth > MAX_NESTING:
            raise too_deep(self._source)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node not in self._sizes:
            # It stands for something that it is within.
            raise too_deep(self._source)
        self._values += self._sizes[node] if is_alias else 1
        self._sizes.setdefault(node, self._values - before)
        if self._values > MAX_VALUES:
            raise UsageError(f"{self._source} has more than {MAX_VALUES:,} values, with its aliases; shorten it")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, of which PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)
