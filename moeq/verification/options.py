"""The flags of `verify` and `compare`, and the combinations of them that are refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from moeq.errors import InvalidArgument
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import VERIFY_TEXT, TextPath
from moeq.modeling.text.sources import Texts, text_name, texts_of
from moeq.modeling.text.windows import WINDOW_TOKENS
from moeq.verification.gates import Gates

DEFAULT_TOKENS = 4096
DEFAULT_TEXT_NAME = "moeq's model-written default text"


@dataclass(frozen=True)
class MeasureOptions:
    """The flags that say how a checkpoint is run beside its source."""

    against: str | Path | None = None
    engine: str | None = None
    target: str | None = None
    text: Texts | None = None
    tokens: int = DEFAULT_TOKENS
    text_column: str | None = None
    sequence_length: int | None = None
    weights_only: bool = False
    device: str = "auto"
    stream: bool | None = None

    def __post_init__(self) -> None:
        if min(self.tokens, self.window) < 2:
            raise InvalidArgument("--tokens and --sequence-length start from 2.")

    @property
    def window(self) -> int:
        """The most tokens in a window of a text."""
        return WINDOW_TOKENS if self.sequence_length is None else self.sequence_length

    @cached_property
    def texts(self) -> dict[str, TextPath]:
        """Each text, under a name that holds no folder. Those that would share one are numbered."""
        texts = texts_of(self.text)
        names = [DEFAULT_TEXT_NAME if text == VERIFY_TEXT else text_name(text) for text in texts]
        numbered = (f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1))
        return dict(zip(numbered, texts, strict=True))

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each text's SHA-256, by its name. Asking for them reads every text, and so refuses a bad one."""
        return {name: text_digest(text, self.text_column) for name, text in self.texts.items()}


@dataclass(frozen=True)
class VerifyOptions(MeasureOptions):
    """The flags of one `verify`, checked against each other when they are built."""

    quick: bool = False
    gates: Gates = field(default_factory=Gates)
    recipe: str | Path | Mapping[str, Any] | None = None
    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quick and (self.text or self.gates or self.recipe is not None or self.weights_only):
            raise InvalidArgument(
                "--text, --weights-only, --recipe and gates such as --max-kl belong to the whole-model pass. "
                "Leave out --quick."
            )
        if min(self.tp, self.ep) < 1:
            raise InvalidArgument("--tp and --ep start from 1.")
