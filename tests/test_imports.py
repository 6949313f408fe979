"""Imports run one way."""

import ast
from pathlib import Path

import moeq

ORDER = [
    *("version", "errors", "json_types", "device", "jit", "progress", "display", "formats"),
    *("families", "quantizers", "runtime", "checkpoint", "loading", "engines", "modeling", "calibration"),
    *("pipeline", "verification", "publish", "integrations", "api", "hf"),
    *("console", "cli", "__init__", "__main__"),
]


def upward_imports(part, source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    ours = [name for name in names if name.startswith("moeq.")]
    return [name for name in ours if ORDER.index(name.split(".")[1]) > ORDER.index(part)]


def test_no_module_imports_from_above():
    package = Path(moeq.__file__).parent
    for path in package.rglob("*.py"):
        part = path.relative_to(package).parts[0].removesuffix(".py")
        assert upward_imports(part, path.read_text("utf-8")) == [], path


def test_an_import_from_above_is_seen_even_inside_a_function():
    assert upward_imports("formats", "def f():\n    from moeq import cli") == ["moeq.cli"]
