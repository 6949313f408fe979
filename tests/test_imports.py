"""Imports run one way, those inside functions included, and the runtime opens no model's files."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import moeq

ROOT = Path(moeq.__file__).parents[1]
ORDER = {
    "moeq": [
        *("version", "errors", "json_types", "device", "jit", "progress", "display", "formats", "families"),
        *("quantizers", "runtime", "checkpoint", "loading", "engines", "modeling", "calibration"),
        *("pipeline", "inspection", "planning", "verification", "comparison", "tuning", "publish", "listing"),
        *("integrations", "arguments", "api", "hf", "console", "commands", "cli", "__main__"),
    ],
    "moeq.formats": [
        *("elements", "schemes", "tensor", "casts", "dtypes", "moe", "naming", "layouts", "finite", "fields"),
        *("codec", "widening", "targets", "checkpoints"),
    ],
}
"""Each part of a package may import only from the parts before it."""
FILE_LIBRARIES = {"fsspec", "huggingface_hub", "mmap", "pickle", "safetensors", "transformers"}
FILE_CALLS = {"open", "read_text", "read_bytes", "fromfile", "memmap", "load"}
KERNEL_LOADS = {"tl.load", "x_tma.load", "w_tma.load", "self.load"}  # the last is LLVM's instruction


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path.read_text("utf-8") for path in (ROOT / "moeq").rglob("*.py")}


def imported_modules(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


def import_graph(sources):
    return {name: SOURCES.keys() & imported_modules(source) for name, source in sources.items()}


def upward_imports(sources):
    found = []
    for package, order in ORDER.items():
        inside = [name for name in SOURCES if name.startswith(f"{package}.")]
        place = {name: order.index(name.removeprefix(f"{package}.").partition(".")[0]) for name in inside}
        for name, imports in import_graph(sources).items():
            if name in place:
                found += [(name, other) for other in imports & place.keys() if place[other] > place[name]]
    return found


def file_access(source):
    libraries = {name.partition(".")[0] for name in imported_modules(source)}
    calls = {ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)}
    return (libraries & FILE_LIBRARIES) | ({call.rpartition(".")[2] for call in calls - KERNEL_LOADS} & FILE_CALLS)


def test_no_files_import_each_other_in_a_circle():
    assert set(TopologicalSorter(import_graph(SOURCES)).static_order()) == SOURCES.keys()


def test_no_file_imports_from_a_later_part():
    assert upward_imports(SOURCES) == []


def test_the_runtime_reads_only_its_own_tile_configs():
    runtime = {name: file_access(source) for name, source in SOURCES.items() if name.startswith("moeq.runtime")}
    assert [name for name, found in runtime.items() if found] == ["moeq.runtime.backends.triton.measured_configs"]


def test_a_planted_circle_inside_a_function_and_a_folder_is_seen():
    planted = SOURCES | {"moeq.formats.elements": "def f():\n    from moeq.formats import schemes"}
    assert upward_imports(planted) == [("moeq.formats.elements", "moeq.formats.schemes")]
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(planted)).prepare()


@pytest.mark.parametrize("line", ["path.read_bytes()", "torch.load(path)", "from safetensors.torch import load_file"])
def test_a_planted_read_is_seen(line):
    assert file_access(line)
