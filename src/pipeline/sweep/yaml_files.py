"""Reading a user's YAML file so that values mean what they look like."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import UsageError

_TAG = "tag:yaml.org,2002:"
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 010 as 8, 1:30:00 as 5400 and off as false. Here what would not print back alike stays text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if node.flow_style and self._lacks_colon(key, value):
                self._rejoin(key, [earlier for _, earlier in pairs.values()])
            elif key.value in pairs:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            else:
                key.tag = key.tag if key.tag == _TAG + "merge" else _TAG + "str"
                pairs[key.value] = key, value
        node.value = list(pairs.values())
        return node

    def _lacks_colon(self, key: yaml.Node, value: yaml.Node) -> bool:
        return value.value == "" and not self._text[key.end_mark.index :].lstrip().startswith(":")

    def _rejoin(self, rest: yaml.Node, values: list[yaml.Node]) -> None:
        """YAML takes the 2 of {devices: 1,2} for a key."""
        if not values or not isinstance(values[-1], yaml.ScalarNode) or ":" in rest.value:
            problem = f"'{rest.value}' needs a colon and a space between key and value"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=rest.start_mark)
        values[-1].tag, values[-1].value = _TAG + "str", f"{values[-1].value},{rest.value}"


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_TAG + "null", _TAG + "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "bool", re.compile(r"(true|false)$", re.I), list("tTfF"))
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"(0|-?[1-9][0-9]{0,30})$"), list("-0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"-?(0|[1-9][0-9]{0,8})\.(0|[0-9]{0,3}[1-9])$"), list("-0123456789")
)


def load_mapping(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "it has a tab where spaces belong" if "'\\t'" in str(error.problem) else error.problem
        raise UsageError(f"{path}{line} is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not plain text; save it as UTF-8.") from None
    except (ValueError, KeyError, AttributeError, RecursionError):  # such as `!!int x`
        raise UsageError(f"{path} is not valid YAML: a value does not fit its tag, or is nested too deeply.") from None
    if len(documents) > 1:
        raise UsageError(f"{path} holds several YAML documents; keep one, and list several grids under `grids`.")
    if not documents:
        raise UsageError(f"{path} is empty; it needs `key: value` lines, such as `devices: [1, 2]`.")
    if not isinstance(documents[0], dict):
        raise UsageError(f"{path} must hold `key: value` lines, such as `devices: [1, 2]`.")
    written = repr(documents[0])
    if _UNDECODABLE in written:  # in a comment it does no harm
        raise UsageError(f"{path} is not text in UTF-8; save it as UTF-8.")
    if re.search(r"[ \[](\[\.\.\.\]|\{\.\.\.\})[,\]}]", written) and "&" in text:
        raise UsageError(f"{path} has an anchor that holds itself; write the value out.")
    return documents[0]


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKED_ENCODINGS.items() if content.startswith(mark)), "utf-8")
    # Pasting and joining files leaves byte-order marks and no-break spaces that nobody can see.
    return content.decode(encoding, "replace").replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")
