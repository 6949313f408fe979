"""The support table names only what exists, and the docs and `moeq list` show it as it is."""

import pytest

from moeq.engines import ENGINES
from moeq.engines.chips import CHIPS, CHIPS_OF_TARGET
from moeq.families.table import BY_MODEL_TYPE
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from moeq.listing import list_rows
from scripts.support_page import PAGE, current_page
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
        "limits": "groups of a row; H % 128; I/TP % 64; `--moe-backend marlin`",
    } in rows
    assert {
        "engine": "trtllm",
        "scheme": "fp8-tensor",
        "format": "modelopt",
        "hardware": "Hopper, Blackwell",
        "evidence": "read from source",
        "limits": "static activations",
    } in rows


def test_every_target_has_its_hardware():
    assert CHIPS_OF_TARGET.keys() == TARGETS.keys()


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_names_exist(engine):
    formats, models = {*engine.mixed_formats, *engine.partial_formats}, set(engine.formats_by_model_type)
    for row in engine.rows:
        assert row.scheme in SCHEMES and set(row.chips) <= CHIPS.keys() and row.run_on in (None, *row.chips)
        formats, models = formats | {row.format}, models | set(row.model_types)
    for bug in engine.known_bugs:
        assert set(bug.schemes) <= SCHEMES.keys() and set(bug.chips) <= CHIPS.keys()
        formats, models = formats | set(bug.formats), models | {*bug.model_types, *bug.except_model_types}
    assert formats <= FORMATS.keys()
    assert models <= BY_MODEL_TYPE.keys()


def test_each_row_that_claims_to_have_been_run_is_a_case_of_its_engine_s_test():
    compared = {(engine, case.values[0]) for engine in COMPARED_ON for case in compared_rows(engine)}
    claimed = [(engine.name, row) for engine in ENGINES.values() for row in engine.rows if row.run_on]
    assert [
        (name, row) for name, row in claimed if (name, row) not in compared or row.run_on != COMPARED_ON[name]
    ] == []


def test_each_family_that_transformers_is_said_to_load_is_a_case_of_its_test():
    granted = {family for family, formats in ENGINES["transformers"].formats_by_model_type.items() if formats}
    assert granted <= {*MODEL_TYPES, *WITHOUT_FORWARD}
