"""The manual's pages, and their code blocks, commands and tables."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TUTORIALS = ["README.md", "docs/start-nvidia.md", "docs/start-amd.md", "docs/start-ascend.md"]
READ_IN_ORDER = [*TUTORIALS, "docs/choosing.md", "docs/troubleshooting.md", "docs/glossary.md"]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def code_blocks(page, language):
    return [code for found, code in CODE_BLOCK.findall(text_of(page)) if found == language]


def commands(page):
    """The words of each command in a page's shell blocks, in order, with the value that the page gives $MODEL."""
    script = "".join(code_blocks(page, "sh")).replace("\\\n", " ")
    if assignment := re.search(r"^MODEL=(.+)$", script, re.MULTILINE):
        script = script.replace(assignment[0], "").replace("$MODEL", assignment[1])
    return [words for line in script.splitlines() if (words := shlex.split(line, comments=True))]


def table_rows(page):
    """The cells of each row of a page's tables, headers included."""
    lines = (line for line in text_of(page).splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
