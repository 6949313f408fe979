"""The support table names only what exists, and the docs and `moeq list` show it as it is."""

import pytest

from moeq.checkpoint.families.table import BY_MODEL_TYPE
from moeq.formats.dialects.table import DIALECTS
from moeq.formats.engines import ENGINES, support_rows
from moeq.formats.engines.base import HARDWARE, HARDWARE_OF_TARGET
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from moeq.pipeline.inspection import list_rows
from tests.formats.engines.page import PAGE, current


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == current(), "Run: python -m tests.formats.engines.page"


def test_the_command_lists_every_row():
    assert list_rows("engines") == support_rows()
    assert len(support_rows()) == sum(len(engine.rows) for engine in ENGINES.values())


def test_every_target_has_its_hardware():
    assert HARDWARE_OF_TARGET.keys() == TARGETS.keys()


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_names_exist(engine):
    dialects, models = {*engine.mixes, *engine.leaves_layers}, set(engine.families)
    for row in engine.rows:
        assert row.scheme in SCHEMES and set(row.hardware) <= HARDWARE.keys() and row.run in (None, *row.hardware)
        dialects, models = dialects | {row.dialect}, models | set(row.models)
    for case in engine.misreadings:
        assert set(case.schemes) <= SCHEMES.keys()
        dialects, models = dialects | set(case.dialects), models | set(case.models)
    assert dialects <= DIALECTS.keys()
    assert models <= BY_MODEL_TYPE.keys()


def test_only_engines_with_a_test_claim_to_have_been_run():
    tested = {path.stem.removeprefix("test_") for path in (PAGE.parents[1] / "tests" / "engines").glob("test_*.py")}
    assert {engine.name for engine in ENGINES.values() if any(row.run for row in engine.rows)} <= tested
