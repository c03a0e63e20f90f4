"""Reading a user's YAML file so that values mean what they look like."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pipeline.config import limits
from pipeline.config.syntax import Quoted
from pipeline.errors import UsageError

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 010 as 8, 1:30:00 as 5400 and off as false. Here what would not print back alike stays text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        names: set[str] = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if node.flow_style and self._lacks_colon(key, value):  # YAML takes the 2 of {devices: 1,2} for a key
                problem = f"'{key.value}' needs a colon and a space between key and value, or brackets round its list"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            key.tag = key.tag if key.tag == _TAG + "merge" else _TAG + "str"
            names.add(key.value)
            if key.value.lower() == "script" and isinstance(value, yaml.SequenceNode):
                for word in (word for word in value.value if isinstance(word, yaml.ScalarNode)):
                    word.tag = _TAG + "str"  # a script is given `True` as it is written
        return node

    def _lacks_colon(self, key: yaml.Node, value: yaml.Node) -> bool:
        return value.value == "" and not self._text[key.end_mark.index :].lstrip().startswith(":")


def _text(_: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    return Quoted(node.value) if node.style else str(node.value)


_Loader.add_constructor(_TAG + "str", _text)
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_TAG + "null", _TAG + "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "bool", re.compile(r"(true|false)$", re.I), list("tTfF"))
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"(0|-?[1-9][0-9]{0,30})$"), list("-0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"-?(0|[1-9][0-9]{0,8})\.(0|[0-9]{0,3}[1-9])$"), list("-0123456789")
)


def load_mapping(path: Path, *, may_be_empty: bool = False) -> dict[str, Any]:
    with _text_of(path) as text:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    if len(documents) > 1:
        raise UsageError(f"{path} holds several YAML documents; keep one, and list several grids under `grids`.")
    if not documents and may_be_empty:
        return {}
    if not documents:
        raise UsageError(f"{path} is empty; it needs `key: value` lines, such as `devices: [1, 2]`.")
    if not isinstance(documents[0], dict):
        raise UsageError(f"{path} must hold `key: value` lines, such as `devices: [1, 2]`.")
    return documents[0]


def load_as_hydra_does(path: Path) -> Any:
    """For the user's groups, whose values must be what they are in the user's own program."""
    from omegaconf import OmegaConf

    with _text_of(path) as text:
        return OmegaConf.to_container(OmegaConf.create(text))


def package_of(path: Path) -> str | None:
    """A file that cannot be read has none, and is refused only if it is used."""
    with contextlib.suppress(UsageError):
        header = re.match(r"(?:\s*#[^\r\n]*[\r\n])*?\s*#\s*@package +(\S+)", read_text(path))
        return header[1] if header and header[1] != "_group_" else None
    return None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > limits.FILE_BYTES:
        raise UsageError(f"{path} is above the limit of {limits.FILE_BYTES // 2**20} MiB for a config file.")
    # YAML allows the encodings that JSON does. What is left behind by pasting and joining files cannot be seen.
    return content.decode(json.detect_encoding(content), "replace").translate({0xFEFF: "", 0xA0: " ", 0x1A: ""})


@contextlib.contextmanager
def _text_of(path: Path) -> Iterator[str]:
    """The file's text, once it is known not to grow beyond the limits when it is loaded."""
    try:
        text = read_text(path)
        limits.measure_yaml(text, path)
        yield text
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "it has a tab where spaces belong" if "'\\t'" in str(error.problem) else error.problem
        raise UsageError(f"{path}{line} is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not plain text; save it as UTF-8.") from None
    except (ValueError, KeyError, AttributeError, AssertionError) as error:  # such as `!!int x`
        problem = str(error).partition("\n")[0][:200] or "it is no mapping"
        raise UsageError(f"{path} holds a value that does not fit its tag or a config: {problem}.") from None
