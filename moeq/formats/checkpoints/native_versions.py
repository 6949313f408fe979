"""What the format versions of kernel-ready checkpoints differ in, so that each is read as it was written.

Version 2 changes one tensor: the `_folded_scale` of target paddle's dynamic W4AFP8 divides by 440, and not by 448.
"""

from dataclasses import replace

from moeq.errors import MoeqError
from moeq.formats.codec import ExpertCodec
from moeq.formats.fields import Field
from moeq.formats.targets.derived import FoldedScale

FORMAT_VERSION = 2


def check_version(version: object, file: str) -> None:
    """Refuse a format version that no release up to this one wrote."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise MoeqError(
            f"{file} has format version {version!r}, and this moeq reads 1 to {FORMAT_VERSION}. Upgrade moeq."
        )


def as_in_version(version: int, codec: ExpertCodec) -> ExpertCodec:
    """Return the codec whose derived tensors are those that `version` wrote."""
    if version > 1 or codec.scheme.static:
        return codec
    return replace(codec, fields=tuple((name, tuple(map(_in_version_1, fields))) for name, fields in codec.fields))


def _in_version_1(field: Field) -> Field:
    if isinstance(field.part, FoldedScale):
        return replace(field, part=replace(field.part, dynamic_peak=field.part.inputs.max))
    return field
