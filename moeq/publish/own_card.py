"""The model card that a team gives with `--card`, into which moeq's sections go."""

import re
from dataclasses import dataclass
from pathlib import Path

from moeq.checkpoint.location import expanded
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.publish.card_metadata import INHERITED_KEYS, as_text, read_card

START, END = "<!-- moeq -->", "<!-- /moeq -->"
"""The lines around moeq's sections. So a published card can be edited and given again, and its figures are renewed."""
_MARK = re.compile(r"^[ \t]*<!--\s*(/?)\s*moeq\s*-->[ \t]*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class OwnCard:
    """A team's metadata, and its text before and after moeq's sections."""

    path: Path
    metadata: Json
    before: str
    after: str

    def around(self, sections: str) -> str:
        """Return the card's text with `sections` in their place."""
        parts = (self.before, START, sections, END, self.after)
        return "\n\n".join(part.strip("\n") for part in parts if part.strip()) + "\n"


def read_own_card(name: str | Path) -> OwnCard:
    """Read a Markdown file. moeq's sections go where it has the line `START`, or else at its end."""
    path = expanded(name)
    metadata, text = read_card(path)
    if not (metadata or text.strip()):
        raise MoeqError(f"The card {path} is empty. Write your text in it, or leave out --card.")
    metadata |= {key: as_text(metadata[key]) for key in (*INHERITED_KEYS, "tags") if key in metadata}
    match _MARK.split(text):
        case [before]:
            return OwnCard(path, metadata, before, "")
        case [before, "", after] | [before, "", _, "/", after]:
            return OwnCard(path, metadata, before, after)
    raise MoeqError(f"The card {path} must have the line {START} only once, and any {END} after it. Remove the others.")
