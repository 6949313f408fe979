"""Only moeq/modeling/adapter.py may touch what transformers keeps private."""

import ast
import tomllib
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from packaging.requirements import Requirement

import moeq

PACKAGE = Path(moeq.__file__).parent
ADAPTER = PACKAGE / "modeling" / "adapter.py"
PUBLIC_MODULES = ("transformers", "transformers.quantizers")
"""The second is where transformers' guide to new quantization methods imports from."""
OWNERS = (transformers.PreTrainedModel, transformers.PreTrainedConfig, transformers.PreTrainedTokenizerBase)
PRIVATE = {name for owner in (*OWNERS, transformers.logging) for name in dir(owner) if name.startswith("_")}
PRIVATE |= {"_is_hf_initialized", "_attn_implementation", "_experts_implementation", "_apply_gate", "__func__"}
PRIVATE -= set(dir(transformers.PreTrainedModel.__mro__[1])) | {"__file__", "__name__", "__post_init__"}


def private_uses(source):
    """The imports of transformers' inner modules in `source`, and its uses of transformers' private attributes."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names if alias.name.startswith("transformers.")]
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "transformers":
            found += [alias.name for alias in node.names if node.module not in PUBLIC_MODULES or alias.name[0] == "_"]
        elif isinstance(node, ast.Attribute) and node.attr in PRIVATE and ast.unparse(node.value) != "self":
            found.append(node.attr)
    return found


def test_no_other_file_touches_a_private_name():
    uses = {path: found for path in PACKAGE.rglob("*.py") if (found := private_uses(path.read_text("utf-8")))}
    assert list(uses) == [ADAPTER], uses


@pytest.mark.parametrize(
    "line",
    [
        "from transformers.core_model_loading import WeightRenaming",
        "import transformers.modeling_utils",
        "model._load_pretrained_model()",
        "transformers.logging._tqdm_active = False",
        "tensor._is_hf_initialized = True",
    ],
)
def test_a_private_name_is_seen(line):
    assert private_uses(line)


def bounds_of(package):
    """Return the bounds that pyproject.toml puts on a dependency, as (major, minor) by operator."""
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    (accepted,) = [need.specifier for need in map(Requirement, project["dependencies"]) if need.name == package]
    return {bound.operator: release_of(bound.version) for bound in accepted}


def release_of(version):
    return tuple(map(int, version.split(".")[:2]))


def test_the_tests_run_at_the_end_of_the_accepted_versions_that_they_claim_to(pytestconfig):
    major, minor = release_of(transformers.__version__)
    if pytestconfig.getoption("oldest_transformers"):
        assert (major, minor) == bounds_of("transformers")[">="]
        assert release_of(huggingface_hub.__version__) == bounds_of("huggingface_hub")[">="]
    else:
        assert (major, minor + 1) == bounds_of("transformers")["<"]
