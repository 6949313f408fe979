"""Every cell of the support table and of the targets' tables is written and passes verify; the rest is refused."""

import re

import pytest

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.engines import ENGINES, CheckpointTraits, serving_flags
from moeq.engines.chips import CHIPS, CHIPS_OF_TARGET
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from tests.support.engine_cases import Sources
from tests.support.models import save_tokenizer
from tests.support.tiny import save_checkpoint, tiny_tensors

SIZES = {"hidden": 256, "intermediate": 512, "experts": 2, "top_k": 1, "layers": 1, "n_group": 1}
TARGET_OF = {chips[0]: target for target, chips in CHIPS_OF_TARGET.items() if len(chips) == 1}
ROWS = [(engine.name, row) for engine in ENGINES.values() for row in engine.rows if row.format != "moeq"]
CELLS = {
    (row.scheme, row.format, static, row.group_sizes[0] if row.group_sizes else None): (engine, row)
    for engine, row in ROWS
    for static in row.static
}
STATIC_KERNELS = [("rocm-mi300", "fp8-tensor"), ("blackwell-trtllm", "fp8-tensor"), ("paddle", "w4a8")]
STATIC_KERNELS += [("paddle", "w4a8-fp8"), ("rocm", "mxfp4-a8")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"), **SIZES)


def flags_of(scheme, static=False, group=None):
    tokens = {"calibration_tokens": 512} if static or SCHEMES[scheme].static else {}
    return {"scheme": scheme, "static_activations": static, "group_size": group, **tokens}


def assert_verified(folder, **options):
    result = moeq.verify(folder, quick=True, **options)
    assert result["passed"] and result["source"] and len(result["layers"]) == 1, result["problems"]


def assert_way_to_an_engine(folder, target):
    """The line that a kernel-ready run prints works; where it prints none, no engine can be had."""
    written, served = Checkpoint.open(folder), folder.with_name("served")
    manifest = OutputManifest({one.name: one.codec for one in written.layers})
    flags = serving_flags(CheckpointTraits.of(written.model_type, written.format.name, manifest), target)
    if flags is None:
        for engine in ENGINES:
            with pytest.raises(moeq.MoeqError):
                moeq.convert(folder, served, engine=engine)
        return
    loaders = [one for one in moeq.convert(folder, served, **flags)["loads_in"] if one["engine"] == flags["engine"]]
    chips = CHIPS_OF_TARGET[target] if "target" in flags else CHIPS
    assert any(CHIPS[chip] in one["hardware"] for one in loaders for chip in chips)


@pytest.mark.parametrize(("scheme", "format", "static", "group"), CELLS)
def test_every_scheme_and_format_of_the_support_table(sources, tmp_path, scheme, format, static, group):
    engine, row = CELLS[scheme, format, static, group]
    source = sources.for_row(row)
    summary = moeq.quantize(source, tmp_path / "out", engine=engine, format=format, **flags_of(scheme, static, group))
    written = Checkpoint.open(tmp_path / "out")
    assert (written.format.name, written.layers[0].scheme.name) == (format, scheme)
    assert written.layers[0].scheme.static == (static or SCHEMES[scheme].static)
    assert engine in {loader["engine"] for loader in summary["loads_in"]}
    assert_verified(tmp_path / "out")


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_alone_picks_a_format_that_it_loads_on_each_of_its_chips(sources, tmp_path, engine):
    for row in [row for name, row in ROWS if name == engine]:
        source = sources.for_row(row)
        for chip in set(row.chips) & set(TARGET_OF):
            flags = flags_of(row.scheme, row.static[0]) | {"engine": engine, "target": TARGET_OF[chip], "tp": 2}
            flags |= {"tp": 1} if ENGINES[engine].tp_sizes == (1,) else {}
            loaders = moeq.quantize(source, tmp_path / "out", dry_run=True, **flags)["loads_in"]
            fitting = [one for one in loaders if one["engine"] == engine and CHIPS[chip] in one["hardware"]]
            assert fitting and flags["tp"] in fitting[0]["tp"], flags


@pytest.mark.parametrize(
    ("target", "scheme", "static"),
    [(name, scheme, False) for name, target in TARGETS.items() for scheme in target.kernels]
    + [(*pair, True) for pair in STATIC_KERNELS],
)
def test_every_scheme_of_every_target_on_two_ranks(sources, tmp_path, target, scheme, static):
    """One rank is the round trip's, in test_convert.py."""
    summary = moeq.quantize(sources(), tmp_path / "out", target=target, tp=2, **flags_of(scheme, static))
    assert (summary["format"], summary["target"], summary["tp"]) == ("moeq", target, 2)
    assert {loader["engine"] for loader in summary["loads_in"]} == {"vllm"}
    assert_verified(tmp_path / "out")
    assert_way_to_an_engine(tmp_path / "out", target)


def suggestions(message):
    """Each change of a flag that a refusal names, as keywords."""
    for option in message.partition("What works: ")[2].removesuffix(".").split("; "):
        negated, flag, values = re.fullmatch(r"(no )?--([\w-]+) ?(.*)", option).groups()
        for value in values.split(" or "):
            yield {flag.replace("-", "_"): None if negated else int(value) if value.isdigit() else value or True}


@pytest.mark.parametrize(
    ("flags", "cause", "way_out"),
    [
        ({"scheme": "w4a16", "engine": "vllm", "tp": 4}, "192 of the 768 channels", "--tp 1 or 2; --group-size 64"),
        ({"scheme": "w8a16", "engine": "vllm", "target": "rocm", "tp": 4}, "multiple of 128", "--group-size 64 or 32"),
        ({"scheme": "fp8-block", "engine": "sglang", "tp": 4}, "no multiple of 128", "--engine vllm"),
        ({"scheme": "w4a8-fp8", "engine": "vllm", "tp": 2}, "no multiple of 256", "--tp 1; --scheme w4a16"),
        ({"scheme": "w4a8-fp8", "tp": 4}, "No engine loads", "--tp 1 or 2"),
        ({"scheme": "w8a8", "engine": "vllm-ascend", "tp": 3}, "TP 1/2/4/8/16", "--tp 1 or 2 or 4 or 8 or 16"),
        ({"scheme": "fp8-block", "target": "rocm", "tp": 8}, "leave a rank empty", "--tp 1 or 2 or 4"),
        ({"scheme": "nvfp4-a16", "target": "ascend"}, "it has w8a8, w4a8, bf16", "--scheme w4a8"),
        (
            {"scheme": "mxfp8", "engine": "vllm-ascend", "target": "ascend"},
            "cannot load mxfp8 on Ascend",
            "no --target",
        ),
        ({"scheme": "fp8-tensor", "engine": "trtllm"}, "trtllm cannot load", "--static-activations"),
        ({"scheme": "nvfp4-a16", "engine": "transformers"}, "transformers cannot load", "--engine vllm"),
        ({"scheme": "w8a8", "engine": "transformers"}, "`import moeq.hf`", "--scheme w8a16"),
        ({"scheme": "w4a16", "format": "fp8"}, "it holds fp8-tensor", "no --format"),
        ({"scheme": "mxfp4", "format": "mxfp4"}, "only for gpt_oss", "no --format"),
    ],
)
def test_a_refusal_comes_first_and_all_that_it_suggests_works(tmp_path, flags, cause, way_out):
    source = save_checkpoint(tmp_path / "in", *tiny_tensors(layers=1, experts=1, intermediate=768))
    save_tokenizer(source)
    with pytest.raises(moeq.MoeqError) as refusal:
        moeq.quantize(source, tmp_path / "out", **flags)
    message = str(refusal.value)
    assert cause in message and way_out in message
    assert list(tmp_path.iterdir()) == [source]
    for change in suggestions(message):
        assert moeq.quantize(source, tmp_path / "out", dry_run=True, **flags | change)["moe_layers"] == 1


@pytest.mark.parametrize(
    ("model_type", "engine", "cause"),
    [
        ("granitemoe", "trtllm", "not known to load granitemoe models"),
        ("granitemoe", "atom", "not known to load granitemoe models"),
        ("llama4_text", "atom", "not known to load llama4_text models"),
        ("mixtral", "fastdeploy", "not known to load mixtral models"),
        ("jamba", "sglang", "not known to load jamba models"),
        ("solar_open", "vllm", "not known to load solar_open models"),
        ("gpt_oss", "fastdeploy", "gpt_oss models only as plain"),
        ("llama4_text", "transformers", "at random"),
    ],
)
def test_a_family_that_an_engine_lacks_is_refused(sources, tmp_path, model_type, engine, cause):
    with pytest.raises(moeq.MoeqError, match=cause):
        moeq.quantize(sources(model_type), tmp_path / "out", scheme="fp8-block", engine=engine)


@pytest.mark.parametrize(
    ("flags", "format"),
    [
        ({"scheme": "fp8-block"}, "fp8"),
        ({"scheme": "fp8-channel"}, "compressed-tensors"),
        ({"scheme": "fp8-channel", "engine": "vllm", "target": "h100"}, "compressed-tensors"),
        ({"scheme": "mxfp4-a4", "engine": "vllm", "target": "mi355"}, "quark"),
        ({"scheme": "nvfp4-a16", "engine": "TensorRT-LLM"}, "modelopt"),
        ({"scheme": "w4a8", "engine": "vllm_ascend"}, "modelslim"),
        ({"scheme": "w4a8-fp8", "engine": "sglang"}, "compressed-tensors"),
        ({"scheme": "fp8-block", "engine": "fastdeploy"}, "fp8"),
    ],
)
def test_the_usual_choices(tiny, tmp_path, flags, format):
    assert moeq.quantize(tiny, tmp_path / "out", dry_run=True, **flags)["format"] == format
