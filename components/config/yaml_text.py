"""YAML read as researchers mean it."""

import re
from typing import Any

import yaml

from rlscale.components.errors import UserError

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars: 1e-5 is a number, 010 is ten, and `no` is a word. Repeated keys are refused."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern, _first in (
    ("bool", r"(?i:true|false)$", "tTfF"),
    ("int", r"[-+]?\d[\d_]*$", "-+0123456789"),
    ("float", r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$", "-+.0123456789"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), list(_first))
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader), [100_000])
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Correct the YAML there."
        raise UserError(f"{origin}{where}: {error.problem}. {hint}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not usable YAML: {str(error)[:200]}. Correct it and try again.") from error


def _unshared(value: Any, allowance: list[int]) -> Any:
    """A copy in which aliases are separate objects, so that an override changes one place only."""
    allowance[0] -= 1
    if allowance[0] < 0:
        raise ValueError("its aliases expand to too many values")
    if isinstance(value, dict):
        return {str(key): _unshared(item, allowance) for key, item in value.items()}
    return [_unshared(item, allowance) for item in value] if isinstance(value, list) else value
