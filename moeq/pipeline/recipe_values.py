"""The types of a recipe's single values, each with the parser that takes it as people write it."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PlainValidator, TypeAdapter

from moeq.engines.gpus import find_gpu
from moeq.errors import look_up
from moeq.formats.schemes import WHOLE, scheme_named
from moeq.modeling.text.files import InlineText
from moeq.modeling.text.sources import DEFAULT_TEXT, texts_of

METHODS = {name: name for name in ("nearest", "search", "gptq")}


def one_line(value: Any) -> str:
    """Return a name or a path as one stripped line of text."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or not str(value).isprintable():
        raise ValueError("not one line of text")
    return str(value).strip()


def _texts(value: Any) -> tuple[str | InlineText, ...]:
    """Return the names of the calibration texts, or the documents of one that has no name."""
    return tuple(text if isinstance(text, InlineText) else one_line(text) for text in texts_of(value, DEFAULT_TEXT))


def _group_size(value: Any) -> int:
    """Return the group size that a value spells, which is `WHOLE` for one scale per row."""
    typed = str(value).strip().lower()
    if typed in ("0", "-1", "row", "channel"):
        return WHOLE
    if typed not in ("16", "32", "64", "128", "256"):
        raise ValueError("not a group size")
    return int(typed)


def _plain_gpu_name(name: str) -> str:
    """Return one spelling for all of a GPU's names, and any other name as it is."""
    gpu = find_gpu(name)
    return gpu.name if gpu else name


def _size(value: Any) -> int:
    """Return the bytes in a size such as 5GB. `ByteSize` alone ignores a tail, and would read `2000,5MB` as 2000."""
    if not re.fullmatch(r"\s*\d{1,15}(\.\d+)?\s*[A-Za-z]*\s*", str(value)):
        raise ValueError("not a number and a unit")
    return int(TypeAdapter(ByteSize).validate_python(re.sub(r"[iI]\s*$", "iB", str(value))))  # 4Gi is 4GiB


Text = Annotated[str, BeforeValidator(one_line)]
Name = Annotated[Text, AfterValidator(lambda name: name.lower().replace("_", "-"))]
TargetName = Annotated[Name, AfterValidator(_plain_gpu_name)]
SchemeName = Annotated[Text, AfterValidator(lambda name: scheme_named(name).name)]
Method = Annotated[Text, AfterValidator(lambda name: look_up("method", name, METHODS, {"rtn": "nearest"}))]
CacheChoice = Annotated[Literal["fp8", "none"], BeforeValidator(lambda value: one_line(value).lower())]
GroupSize = Annotated[int, BeforeValidator(_group_size)]
Count = Annotated[int, Field(ge=1, lt=10**9), BeforeValidator(str)]
Bits = Annotated[float, Field(gt=0, le=16), BeforeValidator(str)]
KL = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(str)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(str)]
Texts = Annotated[tuple[str | InlineText, ...], PlainValidator(_texts)]
Size = Annotated[int, Field(ge=1000), BeforeValidator(_size)]
