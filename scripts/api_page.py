"""The writer of docs/api.md, from the public names' docstrings. Run it as `python -m scripts.api_page`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import moeq
from moeq.loading.layer_options import LayerOptions
from moeq.runtime.layer import MoELayer
from scripts.support_page import markdown_table, quoted

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
OPENING = """# Python API

<!-- Written by `python -m scripts.api_page`. Edit the docstrings, not this page. -->

These names and [`import moeq.hf`](transformers.md) are the whole public interface. Programs that use it, and the
checkpoints and recipes that moeq wrote, keep working in later releases.

```python
import moeq

summary = moeq.quantize("owner/model", "out", scheme="mxfp4", engine="vllm")
assert moeq.verify("out", quick=True)["passed"]
```

A function that is named like a [command](commands.md) takes its flags as keywords, and returns what `--json` prints.
`Texts` is [one text or a list](text.md). Progress goes to the `moeq` logger, at INFO. The
[glossary](glossary.md#shapes) has the letters in shapes, and [FusedMoE](fused-moe.md) has examples of the layer."""
ARGUMENT = re.compile(r"^(\w+(?:, \w+)*)  +(.+)$", re.MULTILINE)
"""A docstring's line about arguments: their names, two spaces or more, and their meaning."""


def description(documented: Any) -> str:
    """Return a docstring as Markdown, with its lines about arguments as a table."""
    docstring = inspect.getdoc(documented) or ""
    prose = ARGUMENT.sub("", docstring).strip()
    rows = [(quoted(names.split(", ")), meaning) for names, meaning in ARGUMENT.findall(docstring)]
    return f"{prose}\n\n{markdown_table(['Argument', 'Meaning'], rows)}" if rows else prose


def signature(function: Callable[..., Any]) -> str:
    """Return a function's decorators and header, as its source has them."""
    source = textwrap.dedent(inspect.getsource(function))
    docstring = ast.parse(source).body[0].body[0]
    header = source.splitlines()[: docstring.lineno - 1]
    return "\n".join(line for line in header if line != "@checked") + " ..."


def fields(options: type) -> str:
    """Return a dataclass's fields with their types and defaults."""
    source = inspect.getsource(options)
    body = ast.parse(source).body[0].body
    return "\n".join(ast.get_source_segment(source, node) for node in body if isinstance(node, ast.AnnAssign))


def methods(layer: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the public methods and properties that a class defines itself, in its order."""
    for name, member in vars(layer).items():
        if not name.startswith("_"):
            yield name, member.fget if isinstance(member, property) else getattr(layer, name)


def section(heading: str, documented: Any, code: str | None = None) -> str:
    parts = [heading, description(documented)]
    if code:
        parts.append(f"```python\n{code}\n```")
    return "\n\n".join(parts)


def sections() -> Iterator[str]:
    public = {name: getattr(moeq, name) for name in moeq.__all__}
    for name, function in public.items():
        if inspect.isfunction(function):
            yield section(f"## `moeq.{name}`", function, signature(function))
    yield section("## `moeq.MoeqError`", moeq.MoeqError)
    yield "Its `code` is one of the [error codes](commands.md#exit-status-and-errors). A failed run raises it too."
    yield section("## `moeq.FusedMoE`", moeq.FusedMoE)
    for name, method in [*methods(moeq.FusedMoE), *methods(MoELayer)]:
        yield section(f"### `{name}`", method, signature(method))
    yield section("### `LayerOptions`", LayerOptions, fields(LayerOptions))


def current_page() -> str:
    """Return docs/api.md as the docstrings have it today."""
    return "\n\n".join([OPENING, *sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
