"""HumanEval and MBPP, prompted as in BigCode's evaluation harness, and the program that tests an output."""

import ast
import json
import re
import textwrap
import warnings
from collections.abc import Sequence

from parapo.config.kinds import KINDS
from parapo.evaluation.protocols import Item, OutputRow
from parapo.sources.documents import Record, SourceFile, read_records
from parapo.stage_settings.evaluation import ItemSelection

_CODE_FENCE = re.compile(r"```\w*")
_BODY_END = re.compile(r"\n(?:class|def|#|if|print|assert|@|<file_sep>)")
_CODE_START = re.compile(r"^(?:def |class |import |from \S+ import |@|\w+ *=)", re.MULTILINE)


def read_humaneval(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected HumanEval problems, with their `entry_point` and `tests` in `detail`."""
    items = []
    for record in read_records(source_files, "prompt"):
        entry_point = record.get_field("entry_point")
        detail = {"entry_point": entry_point, "tests": f"{record.get_field('test')}\ncheck({entry_point})"}
        # Many tokenizers merge a newline with the following indentation, so a trailing newline would end the function.
        prompt = record.get_field("prompt").rstrip()
        items.append(Item(id=record.id, prompt=prompt, reference=record.get_field("canonical_solution"), detail=detail))
    return selection.sample_items(items)


def _get_statements(record: Record, column: str) -> list[str]:
    """Return the list of strings in the record's `column`. Raises `UserError` for any other value."""
    statements = record.get_field(column, list)
    if not all(isinstance(statement, str) for statement in statements):
        raise record.build_error(f"{column!r} must be a list of Python statements")
    return statements


def read_mbpp(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected problems of full or sanitized MBPP, with `entry_point` and `tests` in `detail`.

    A prompt includes the first test, which gives the function's name.
    """
    items = []
    for record in read_records(source_files, "test_list"):
        description = record.get_field("text" if record.has_field("text") else "prompt")
        code = record.get_field("code")
        tests = _get_statements(record, "test_list")
        defined_names = re.findall(r"\bdef\s+(\w+)", code)
        called_names = [name for name in re.findall(r"(\w+)\s*\(", "".join(tests[:1])) if name in defined_names]
        if not called_names:
            raise record.build_error("expected a first test that calls a function of 'code'")
        setup = _get_statements(record, "test_imports") if record.has_field("test_imports") else []
        if record.has_field("test_setup_code"):
            setup = [*setup, record.get_field("test_setup_code", str | None) or ""]
        detail = {"entry_point": called_names[0], "tests": "\n".join([*setup, *tests])}
        prompt = f'"""\n{description}\n{tests[0]}\n"""\n'
        items.append(Item(id=record.id, prompt=prompt, reference=code, detail=detail))
    return selection.sample_items(items)


def _parse_statements(code: str) -> list[ast.stmt] | None:
    """Return the top-level statements of `code`, or None if it is not valid Python."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(code).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _is_usage_example(statement: ast.stmt, function_name: str) -> bool:
    """Return whether a top-level `statement` is example code rather than a definition, import or constant."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return any(isinstance(node, ast.Name) and node.id in (function_name, "input") for node in ast.walk(statement))
    return not isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)


def _extract_definition(text: str, function_name: str) -> str | None:
    """Return the code in `text` that defines `function_name`, without surrounding prose or trailing usage examples."""
    text = textwrap.dedent(text).strip()
    code_start = _CODE_START.search(text)
    lines = text[code_start.start() :].split("\n") if code_start else []
    unindented_indices = (index for index in reversed(range(len(lines))) if lines[index][:1].strip())
    for end_index in [len(lines), *unindented_indices]:
        if (statements := _parse_statements("\n".join(lines[:end_index]))) is not None:
            break
    is_defined = False
    for statement in statements or []:
        if is_defined and _is_usage_example(statement, function_name):
            return "\n".join(lines[: statement.lineno - 1])
        is_defined = is_defined or (isinstance(statement, ast.FunctionDef) and statement.name == function_name)
    return "\n".join(lines[:end_index]) if is_defined else None


def _extract_body(text: str, prompt_code: str) -> str | None:
    """Return the start of `text` if it is a valid body for the function that `prompt_code` ends in, or else None."""
    body = _BODY_END.split(f"\n{text}")[0]
    return body if prompt_code and re.match(r"\s*\n[ \t]+\S", body) and _parse_statements(prompt_code + body) else None


def build_program(kind_name: str, row: OutputRow) -> str:
    """Return the source code of the first solution in the row's output, followed by the item's tests.

    The solution is selected without running any code, so each item gets exactly one attempt.
    """
    detail = json.loads(row["detail"])
    sections = _CODE_FENCE.split(re.sub(r"\r\n?", "\n", row["output"]))
    # Even an output that repeats the signature may depend on the imports and helper functions in the prompt.
    prompt_code = row["prompt"] if KINDS[kind_name].prompt_is_code else ""
    solutions = (
        _extract_body(section, prompt_code) or _extract_definition(section, detail["entry_point"])
        for section in sections
    )
    # An output without a solution runs unchanged, so that the outcome reports its error.
    return f"{prompt_code}\n{next(filter(None, solutions), sections[0])}\n\n{detail['tests']}\n"
