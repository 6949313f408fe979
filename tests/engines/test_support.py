"""The support table names only what exists, and the docs and `moeq list` show it as it is."""

import re

import pytest

from moeq.engines import ENGINES
from moeq.engines.chips import CHIPS, CHIPS_OF_TARGET
from moeq.engines.support import SERVING_ENGINES
from moeq.engines.support_text import READ, evidence_for
from moeq.families.table import BY_MODEL_TYPE
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from moeq.listing import list_rows
from scripts.support_page import PAGE, current_page
from tests.support.engine_cases import JUDGES, row_cases
from tests.support.interop import COMPARED_ON, compared_rows
from tests.support.models import MODEL_TYPES, WITHOUT_FORWARD


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "Run: python -m scripts.support_page"


def test_the_command_lists_rows_in_words():
    rows = list_rows("engines")
    assert {row["engine"] for row in rows} == {
        *("vllm", "sglang", "transformers", "trtllm", "atom", "vllm-ascend", "fastdeploy")
    }
    assert {
        "engine": "vllm",
        "scheme": "w4a16",
        "format": "compressed-tensors",
        "hardware": "Hopper",
        "evidence": "run on Hopper",
        "computes_with": "",
        "limits": "groups of a row; H % 128; I/TP % 64",
        "command": "vllm serve {model} --tensor-parallel-size 1 --moe-backend marlin",
    } in rows
    assert {
        "engine": "sglang",
        "scheme": "mxfp4-a4",
        "format": "quark",
        "hardware": "MI300",
        "evidence": "parsed by the engine's code",
        "computes_with": "16-bit activations",
        "limits": "",
        "command": "SGLANG_USE_AITER=1 python -m sglang.launch_server --model-path {model} --tp 1",
    } in rows
    assert {row["evidence"] for row in rows if row["engine"] in ("trtllm", "fastdeploy")} == {"read from source"}


def test_aiter_is_switched_on_in_every_command_for_a_standard_format_on_amd():
    for row in list_rows("engines"):
        if row["engine"] in ("vllm", "sglang") and row["format"] != "moeq":
            assert ("USE_AITER=1" in row["command"]) == ("MI3" in row["hardware"]), row


def test_every_target_has_its_hardware():
    assert CHIPS_OF_TARGET.keys() == TARGETS.keys()


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_names_exist(engine):
    formats = {*engine.mixed_formats, *engine.partial_formats, *engine.unlisted_formats}
    models = {*engine.model_types, *engine.formats_by_model_type}
    for flag in engine.chip_flags:
        formats, models = formats | set(flag.formats), models | set(flag.model_types)
    for row in (*engine.rows, *engine.unchecked_rows):
        assert row.scheme in SCHEMES and set(row.chips) <= CHIPS.keys() and row.run_on in (None, *row.chips)
        formats, models = formats | {row.format}, models | set(row.model_types)
    for bug in engine.known_bugs:
        assert set(bug.schemes) <= SCHEMES.keys() and set(bug.chips) <= CHIPS.keys()
        formats, models = formats | set(bug.formats), models | {*bug.model_types, *bug.except_model_types}
    assert formats <= FORMATS.keys()
    assert models <= BY_MODEL_TYPE.keys()


def cases_in(path):
    """The cases with which a file's tests are parametrized. It cannot be imported without its engine."""
    lines = (PAGE.parents[1] / path).read_text().splitlines()
    calls = [match for line in lines if (match := re.search(r'row_cases\("([\w-]+)"\)', line))]
    return {(match[1], *cell(*case.values)) for match in calls for case in row_cases(match[1])}


def cell(row, static, group):
    return row.scheme, row.format, static, group


def cells(row):
    return [cell(row, static, group) for static in row.static for group in row.group_sizes or [None]]


def test_each_row_that_claims_to_have_been_run_is_a_case_of_its_engine_s_test():
    compared = {(name, chip, case.values[0]) for name, chip in COMPARED_ON.items() for case in compared_rows(name)}
    compared |= {("vllm", "cpu", case.values[0]) for case in row_cases("vllm") if case.values[0].format == "moeq"}
    claimed = {(engine.name, row.run_on, row) for engine in ENGINES.values() for row in engine.rows if row.run_on}
    assert claimed <= compared


def test_each_row_that_claims_to_have_been_parsed_is_a_case_of_a_suite_that_make_runs():
    claimed = {
        (engine.name, *one)
        for engine in SERVING_ENGINES
        for row in engine.rows
        if any(evidence_for(engine, [row], chip) != READ for chip in row.chips)
        for one in cells(row)
    }
    assert claimed == {case for path in JUDGES.values() for case in cases_in(path)}
    makefile = (PAGE.parents[1] / "Makefile").read_text()
    assert all(path in makefile or path.startswith("tests/vllm/") for path in JUDGES.values())


@pytest.mark.parametrize("name", JUDGES)
def test_make_installs_the_version_that_the_table_describes(name):
    assert re.search(f"(==|:= ){ENGINES[name].version}", (PAGE.parents[1] / "Makefile").read_text())


def test_each_family_that_transformers_is_said_to_load_is_a_case_of_its_test():
    assert set(ENGINES["transformers"].model_types) <= {*MODEL_TYPES, *WITHOUT_FORWARD}
