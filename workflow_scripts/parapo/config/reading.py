"""Parse one YAML or JSON config file, within limits on its size."""

import json
import re
from pathlib import Path

import yaml

from parapo.config.schema import RawConfig
from parapo.errors import UserError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000


class _Loader(yaml.SafeLoader):
    """Rejects oversized documents, and duplicate keys, whose first value PyYAML would silently drop."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """Return the mapping of `node`. Raises `yaml.MarkedYAMLError` for a duplicate key."""
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> object:
        """Check the size of the document `node`, then construct it."""
        _check_size(node)
        return super().construct_document(node)


# YAML 1.1 parses 5e-7 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def read_config_file(path: Path) -> RawConfig:
    """Return the mapping in a YAML or JSON file, without validating its keys or following `extends`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
        with path.open("rb") as file:
            content = json.load(file) if path.suffix == ".json" else yaml.load(file, _Loader)
        _check_size(content)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested over {MAX_DEPTH} levels deep, which is the limit.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not a valid config file: {error}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} holds a {type(content).__name__}. A config file must hold keys and values.")
    return content or {}


def parse_overrides(overrides: RawConfig) -> RawConfig:
    """Return Snakemake's `--config` mapping with its nested scalars, which arrive as strings, parsed as YAML."""
    return {key: _parse_override(value) for key, value in overrides.items()}


def _parse_override(value: object) -> object:
    """Return a `--config` value with its single-word strings parsed as YAML scalars, recursively."""
    if isinstance(value, dict):
        return parse_overrides(value)
    if isinstance(value, list):
        return [_parse_override(element) for element in value]
    if isinstance(value, str) and re.fullmatch(r"[\w.+-]+", value):
        return yaml.load(value, _Loader)
    return value


def _check_size(root: object) -> None:
    """Raise `ValueError` past `MAX_VALUES`, or `RecursionError` past `MAX_DEPTH`, in a YAML node or JSON value.

    A YAML alias counts each time that it is used.
    """
    level = [root]
    value_count = 0
    for _ in range(MAX_DEPTH):
        next_level: list[object] = []
        for node in level:
            value = node.value if isinstance(node, yaml.Node) else node
            children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
            next_level += (child[1] if isinstance(child, tuple) else child for child in children)
            if value_count + len(next_level) > MAX_VALUES:
                raise ValueError(f"it has over {MAX_VALUES:,} values, which is the limit")
        level = next_level
        value_count += len(level)
    if level:
        raise RecursionError
