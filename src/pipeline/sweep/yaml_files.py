"""Reading a user's YAML file so that values mean what they look like."""

import re
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import UsageError

_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float", "tag:yaml.org,2002:timestamp")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 010 as 8 and 1:30:00 as 5400. Here only plain decimals are numbers; the rest stays text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _NUMBER_TAGS]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_NUMBER_TAGS[0], re.compile(r"-?(0|[1-9][0-9]*)$"), list("-0123456789"))
_Loader.add_implicit_resolver(_NUMBER_TAGS[1], re.compile(r"-?[0-9]+\.[0-9]+$"), list("-0123456789"))


def load_mapping(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)  # from bytes, so that a BOM picks the encoding
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold `key: value` lines, but it is {'empty' if content is None else 'not so'}.")
    return {str(key): value for key, value in content.items()}
