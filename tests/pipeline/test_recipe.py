from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import moeq
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES
from moeq.pipeline.recipe import KEYS, Recipe, built_in_recipes, load_recipe, recipe_yaml
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes

TEXT = "# for my server\nscheme: w4a16\ngroup_size: 64\nmax_shard_size: 5GB\nlayers:\n  0-1: bf16\n  5: w8a16\n"
LAYERS = {0: {"scheme": "bf16"}, 1: {"scheme": "bf16"}, 5: {"scheme": "w8a16"}}
MEANING = Recipe(scheme="w4a16", group_size=64, layers=LAYERS)


def loaded(data, folder, **flags):
    (path := folder / "recipe.yaml").write_bytes(data.encode(errors="replace") if isinstance(data, str) else data)
    return load_recipe(path, **flags)


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "  \n\n"),
        TEXT.upper(),
        TEXT.replace("_", "-").replace("5GB", "5 gb"),
        '{"scheme": "w4a16", "group_size": 64, "layers": {"0,1": "bf16", "5": {"scheme": "w8a16"}}}',
    ],
)
def test_a_recipe_is_read_as_people_save_it(data, tmp_path):
    assert loaded(data, tmp_path) == MEANING


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sheme: mxfp4", "Unknown key 'sheme'. Did you mean scheme?"),
        ("scheme: mxfp44", "Did you mean mxfp4?"),
        ("scheme: mxfp4\nscheme: w8a8", "given twice"),
        ("group_size: 32\nGroup-Size: 64", "given twice"),
        ("scheme:\N{NO-BREAK SPACE}mxfp4", r"\xa0"),
        ("layers:\n\N{NO-BREAK SPACE}tp: 2", r"\xa0"),
        ("tp:\N{NO-BREAK SPACE}2\nscheme: mxfp4", r"\xa0"),
        ("tp: 2\nlayers:\n\t0: bf16", r"line 3, near ['layers:', '\t0: bf16']"),
        ("# nothing", "is empty"),
        ("max_shard_size: 2000,5MB", "such as 5GB"),
        ("max_shard_size: 5 parsecs", "such as 5GB"),
        ("bits: nan", "up to 16"),
        ("min_top1: 95", "such as 0.95"),
        ("max_kl: -1", "from 0 up"),
        ("calibration: [these are the words of a text and no name]", "Put the text itself in a file"),
        ("tp: 1.5", "a whole number"),
        ("tp: true", "a whole number"),
        ("group_size: 48", "16, 32, 64"),
        ("shared_experts: maybe", "true or false"),
        ("engine: [vllm]", "must be a name"),
        ("layers:\n  0-3: bf16\n  3: w8a8", "Layer 3 is given twice"),
        ("layers:\n  3-1: bf16", "nor a range"),
        ("layers:\n  1: {method: gptq}", "Unknown key 'method'"),
        ("layers:\n  1:", "has no scheme"),
        ("tp: 0", "tp is '0'"),
        ("max_shard_size: lots", "such as 5GB"),
        ("version: 2", "Upgrade moeq"),
        ("- mxfp4", "`key: value` lines"),
        ("a: &a [x]\nb: *a", "aliases"),
        ("scheme: [", "not valid YAML"),
        ("[" * 5000, "brackets"),
        ("#" * 200_000, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_recipe_is_refused_by_name(text, message, tmp_path):
    with pytest.raises(MoeqError, match=r"recipe\.yaml") as error:
        loaded(text, tmp_path)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("tp: 010", {"tp": 10}),
        ("layers:\n  010: bf16", {"layers": {10: {"scheme": "bf16"}}}),
        ("calibration: no", {"calibration": ("no",)}),
        ("shared_experts: Off\nstatic_activations: YES", {"static_activations": True}),
        ("group_size: channel\nmethod: RTN", {"group_size": 0, "method": "nearest"}),
        ("max_shard_size: 1.5GiB", {"max_shard_size": 3 * 2**29}),
        ("max_shard_size: 4Gi", {"max_shard_size": 2**32}),
        ("max_shard_size: 500M\ntp: ~", {"max_shard_size": 500_000_000}),
    ],
)
def test_a_value_means_what_it_says(text, meaning, tmp_path):
    assert loaded(text, tmp_path) == Recipe(**meaning)


@pytest.mark.parametrize("name", ["kernel-ready", "standard"])
def test_a_released_recipe_is_saved_again_byte_for_byte(name):
    path = Path(__file__).parents[1] / "data" / "v1" / name / "moeq-recipe.yaml"
    assert recipe_yaml(load_recipe(path).to_json()) == path.read_bytes()


def test_a_python_tag_is_never_run(tmp_path):
    with pytest.raises(MoeqError):
        loaded(f"scheme: !!python/object/apply:os.mkdir ['{tmp_path}/made']", tmp_path)
    assert not (tmp_path / "made").exists()


def test_flags_override_the_recipe_and_what_belonged_to_them(tmp_path):
    assert loaded(TEXT, tmp_path, group_size=32).group_size == 32
    assert loaded(TEXT, tmp_path, scheme="MXFP4") == Recipe(scheme="mxfp4", layers=LAYERS)
    assert loaded("format: quark", tmp_path, engine="vllm") == Recipe(engine="vllm")
    assert loaded("target: rocm", tmp_path, format="quark") == Recipe(format="quark")
    assert not loaded("static_activations: yes", tmp_path, static_activations=False).static_activations


def test_a_text_is_found_beside_its_recipe(tmp_path):
    (tmp_path / "my text.txt").touch()
    assert loaded("calibration: my text.txt", tmp_path).calibration == (str(tmp_path / "my text.txt"),)


def test_several_texts_and_a_baseline_are_found_beside_their_recipe(tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "last").mkdir()
    recipe = loaded("calibration: [default, a.txt, ./a.txt]\nbaseline: last\nmax-kl: 5e-2\nmin_top1: 0.9", tmp_path)
    gates = {"max_kl": 0.05, "min_top1": 0.9, "baseline": str(tmp_path / "last")}
    assert recipe.to_json() == {"calibration": ["default", str(tmp_path / "a.txt")], **gates}
    assert loaded("baseline: me/model@v1", tmp_path).baseline == "me/model@v1"


def test_a_dictionary_means_what_a_file_does():
    typed = {"version": 1, "scheme": "w4a16", "group-size": 64, "layers": {"0-1": "bf16", 5: "w8a16"}}
    assert load_recipe(typed) == MEANING
    with pytest.raises(MoeqError, match="Did you mean scheme"):
        load_recipe({"sheme": "mxfp4"})
    with pytest.raises(MoeqError, match="or a dictionary"):
        load_recipe(["mxfp4"])


WORDS = (
    st.sampled_from([*SCHEMES, "gptq", "0", "64", "1-3", "5GB", "true", "4.5", "~", "~nobody/x", "a" * 300]) | st.text()
)
ANY_KEYS = st.sampled_from([*KEYS, "version", "2", "0-1"]) | st.text(max_size=3)
DOCUMENTS = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ANY_KEYS, inner, max_size=3)
)


@settings(max_examples=400)
@given(st.dictionaries(ANY_KEYS, DOCUMENTS, max_size=2).map(yaml.safe_dump) | st.text() | st.binary())
def test_anything_is_refused_or_means_the_same_once_saved(tmp_path, data):
    recipe = None
    with suppress(MoeqError):
        recipe = loaded(data, tmp_path)
    if recipe is not None:
        assert loaded(recipe_yaml(recipe.to_json()), tmp_path) == recipe


BUILT_IN = {
    "amd-mxfp4-attn-fp8": ("deepseek_v3", "quark", "atom"),
    "block-fp8": ("qwen3_moe", "fp8", "vllm"),
    "huawei-w8a8": ("deepseek_v3", "modelslim", "vllm-ascend"),
    "nvidia-nvfp4-kv-fp8": ("qwen2_moe", "modelopt", "vllm"),
    "deepseek-mxfp4-mi355": ("deepseek_v3", "quark", "vllm"),
    "gpt-oss-mxfp4": ("gpt_oss", "mxfp4", "vllm"),
    "mxfp4-mixed": ("qwen3_moe", "compressed-tensors", "vllm"),
    "nvfp4-blackwell": ("qwen3_moe", "modelopt", "trtllm"),
    "qwen3-fp8-h100": ("qwen3_moe", "fp8", "vllm"),
    "w4a8-ascend": ("qwen3_moe", "modelslim", "vllm-ascend"),
    "w8a8-ascend": ("qwen3_moe", "modelslim", "vllm-ascend"),
}


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_built_in_recipe_does_its_job_and_its_record_does_it_again(name, tmp_path):
    model_type, format, engine = BUILT_IN[name]
    tiny_model(model_type, source := tmp_path / "source", hidden=128, intermediate=256, experts=4, tokenizer=True)
    if model_type == "deepseek_v3":
        moeq.quantize(source, source := tmp_path / "release", scheme="fp8-block")
    result = moeq.quantize(source, tmp_path / "out", recipe=name, calibration_tokens=512)
    assert result["format"] == format and engine in [loader["engine"] for loader in result["loads_in"]]
    assert moeq.verify(tmp_path / "out", quick=True)["problems"] == []
    moeq.quantize(source, tmp_path / "again", recipe=tmp_path / "out" / "moeq-recipe.yaml")
    assert file_bytes(tmp_path / "again") == file_bytes(tmp_path / "out")
