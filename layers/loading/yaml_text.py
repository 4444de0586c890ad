"""Reads YAML as users write it, within limits, and never runs anything in it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from layers.loading.settings import InputError

MAX_YAML_BYTES = 256 * 1024
MAX_NESTING = 32
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """Adds what PyYAML leaves out: repeated keys are errors, and depth and aliases are bounded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        mark = self.peek_event().start_mark
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise _problem(f"nested more than {MAX_NESTING} deep", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._measure(node)
        elif id(node) not in self._extents:
            raise _problem("an alias refers to itself", mark)
        return node

    def _measure(self, node: Any) -> None:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[id(child)] for child in children]
        size = 1 + sum(size for size, _ in extents)
        depth = 1 + max((depth for _, depth in extents), default=0)
        if size > MAX_VALUES or depth > MAX_NESTING:
            limits = f"{MAX_VALUES:,} values or {MAX_NESTING} levels"
            raise _problem(f"aliases expand to more than {limits}", node.start_mark)
        self._extents[id(node)] = size, depth


def _refuse_repeats(keys: list[Any]) -> None:
    seen = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _problem(f"the key '{key.value}' is repeated", key.start_mark)
            seen.add(key.value)


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _integer(loader: Any, node: Any) -> int:
    return int(node.value) if node.value.isdigit() else int(loader.construct_yaml_int(node))


# YAML 1.1 reads 5e-4 as text and 010 as eight. People mean numbers in base ten.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def parse_yaml(text: str, where: str) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{where}: longer than the limit of {MAX_YAML_BYTES:,} bytes")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: {error}") from error


def parse_mapping(text: str, where: str) -> dict[str, Any]:
    content = parse_yaml(text, where)
    if not isinstance(content, (dict, type(None))):
        raise InputError(f"{where}: expected 'key: value' pairs, not {content!r:.60}")
    return content or {}


def read_text(path: Path, limit: int) -> str:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_mapping(path: Path) -> dict[str, Any]:
    return parse_mapping(read_text(path, MAX_YAML_BYTES), str(path))
