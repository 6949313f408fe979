"""The manual's links, flags, messages and figures are the product's."""

import ast
import inspect
import os
import re

import pytest
import typer

import moeq
from moeq import cli
from moeq.loading.layer_options import LayerOptions
from scripts import api_page
from tests.support.manual import CODE_BLOCK, PAGES, READ_IN_ORDER, ROOT, commands, table_rows, text_of

SOURCES = [path.read_text("utf-8") for path in (ROOT / "moeq").rglob("*.py")]
FLAGS = {
    name: {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}
    for name, command in typer.main.get_command(cli.app).commands.items()
}


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", CODE_BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page, text):
    """The file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", text)):
        yield os.path.relpath((ROOT / page).parent / path, ROOT) if path else page, anchor


def broken(found):
    return [(file, anchor) for file, anchor in found if not resolves(file, anchor)]


def resolves(file, anchor):
    return (ROOT / file).exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_resolves(page):
    assert broken(links(page, text_of(page))) == []


def test_a_wrong_link_or_anchor_is_found():
    text = "[a](gone.md) [b](glossary.md#gone) [c](#gone) [d](../README.md) [e](#the-source)"
    assert broken(links("docs/verify.md", text)) == [
        ("docs/gone.md", ""),
        ("docs/glossary.md", "gone"),
        ("docs/verify.md", "gone"),
    ]


def test_the_pages_that_the_code_names_exist():
    named = {found for source in SOURCES for found in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", source)}
    assert named and broken(named) == []


def test_the_readme_leads_to_every_page():
    assert {file for file, _ in links("README.md", text_of("README.md"))} >= set(PAGES) - {"README.md"}


def test_the_pages_that_are_read_in_order_are_short():
    assert sum(len(text_of(page).split()) for page in READ_IN_ORDER) < 5000


@pytest.mark.parametrize("page", PAGES)
def test_every_command_has_the_flags_that_it_is_shown_with(page):
    for _, name, *words in (words for words in commands(page) if words[0] == "moeq"):
        assert {word for word in words if word.startswith("-")} <= FLAGS[name], name


@pytest.mark.parametrize("name", ["quantize", "convert", "verify", "compare"])
def test_the_page_of_commands_has_every_flag(name):
    shown = set(re.findall(r"`(--?[\w-]+)", text_of("docs/commands.md")))
    assert {flag.replace("--no-", "--") for flag in FLAGS[name]} - shown <= {"--output"}  # it is shown as -o


def test_troubleshooting_quotes_real_messages():
    """An ellipsis stands for a part that depends on the input."""
    nodes = (node for source in SOURCES for node in ast.walk(ast.parse(source)))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quotes = [row[0].strip('"') for row in table_rows("docs/troubleshooting.md") if row[0].startswith('"')]
    assert len(quotes) > 10
    assert [part for quote in quotes for part in quote.split("…") if part.strip() not in strings] == []


def test_the_readme_s_table_has_the_measured_kls():
    measured = {}
    for scheme, method, *cells in table_rows("docs/accuracy.md"):
        if method in ("nearest", "gptq") and (kls := [cell for cell in cells if "±" in cell]):
            measured.setdefault((scheme, method), float(kls[0].split()[0]))
    rows = [row for row in table_rows("README.md") if (row[0], "nearest") in measured]
    assert len(rows) > 3
    for scheme, *_, nearest, gptq in rows:
        assert [nearest, gptq] == [f"{measured[scheme, method]:.3f}" for method in ("nearest", "gptq")], scheme


def test_the_api_page_is_current():
    assert text_of("docs/api.md") == api_page.current_page(), "run `python -m scripts.api_page`"


def test_the_api_page_has_every_public_name():
    assert {f"moeq{name.lower()}" for name in moeq.__all__} <= anchors("docs/api.md")


@pytest.mark.parametrize("builder", [moeq.FusedMoE.from_checkpoint, moeq.FusedMoE.from_tensors, LayerOptions])
def test_a_layer_s_docstrings_describe_exactly_its_keywords(builder):
    lines = api_page.ARGUMENT.findall(inspect.getdoc(builder))
    described = {name for names, _ in lines for name in names.split(", ")}
    assert described == inspect.signature(builder).parameters.keys() - {"path", "up", "down"}  # in the first line
