"""The file moeq-accuracy.json, in which `verify` keeps what it found for `upload`. It holds no local path."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from moeq.checkpoint.documents import json_bytes, read_json
from moeq.checkpoint.inference_files import inference_files
from moeq.checkpoint.record import ACCURACY, Record, crc32_of
from moeq.errors import MoeqError


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Measurement(_Strict):
    """A whole model's accuracy against its recorded source. A figure that was not finite is None."""

    text: str
    """The text file's name without its folder, or a description of the default text."""
    tokens: int
    weights_only: bool
    engine: str | None
    """The engine whose arithmetic on `hardware` was measured, or None for the scheme's own and for `weights_only`."""
    hardware: str | None
    arithmetic: str
    """What the experts were computed with, such as "mxfp4 with MXFP8 activations"."""
    on_calibration_text: bool
    source_is_quantized: bool
    kl: float
    kl_standard_error: float | None
    kl_p99: float | None
    top1_agreement: float | None
    perplexity: float | None
    source_perplexity: float | None
    routing_changed: float | None


class KlSeries(BaseModel):
    """The mean KL on each piece of a text, by which two checkpoints are compared piece by piece."""

    tokens_sha256: str
    kl: list[float] = Field(min_length=2)


class Checks(_Strict):
    """The checks that one run of `verify` made. The defaults are those that every run makes."""

    with_source: bool = False
    engine: str | None = None
    """The engine whose arithmetic on `hardware` was used, or None if that is what a verify uses by default."""
    hardware: str | None = None
    tp: int = 1
    ep: int = 1
    whole_model: bool = False
    with_activations: bool = False
    """Whether the whole model ran with its activations quantized, that is, without --weights-only."""
    text_sha256: str | None = None
    tokens: int = 0
    sequence_length: int | None = None
    """The tokens in a window, or None for the default."""
    max_kl: float | None = None
    max_kl_p99: float | None = None
    min_top1: float | None = None
    baseline: str | None = None
    """The last part of the baseline's path or Hub id."""

    def covers(self, other: "Checks") -> bool:
        """Return whether these checks are at least as strict as `other` in every way."""
        same_arithmetic = (self.engine, self.hardware) == (other.engine, other.hardware)
        return (
            ((self.with_source and same_arithmetic) or not other.with_source)
            and (other.tp, other.ep) in ((1, 1), (self.tp, self.ep))
            and (self.whole_model or not other.whole_model)
            and (self.with_activations or not other.with_activations)
            and other.text_sha256 in (None, self.text_sha256)
            and self.tokens >= other.tokens
            and (self.sequence_length == other.sequence_length or not other.whole_model)
            and _is_within(self.max_kl, other.max_kl)
            and _is_within(self.max_kl_p99, other.max_kl_p99)
            and (self.min_top1 or 0) >= (other.min_top1 or 0)
            and other.baseline in (None, self.baseline)
        )

    def __str__(self) -> str:
        """Return the command that makes these checks."""
        words = ["moeq verify"]
        if not self.whole_model:
            words.append("--quick")
        if self.engine:
            words.append(f"--engine {self.engine} --target {self.hardware}")
        if (self.tp, self.ep) != (1, 1):
            words.append(f"--tp {self.tp} --ep {self.ep}")
        if self.tokens:
            words.append(f"--tokens {self.tokens}")
        for key in ("sequence_length", "max_kl", "max_kl_p99", "min_top1", "baseline"):
            if (value := getattr(self, key)) is not None:
                words.append(f"--{key.replace('_', '-')} {value}")
        command = f"`{' '.join(words)}`"
        return f"{command} on the same text" if self.text_sha256 else command


ANY_VERIFY = Checks()
"""The strictness of the checks that every verify makes, even with no source."""


def _is_within(limit: float | None, other_limit: float | None) -> bool:
    return other_limit is None or (limit is not None and limit <= other_limit)


class _Status(_Strict):
    """The keys of moeq-accuracy.json that are not a measurement's.

    The first release wrote only `crc32` and `passed`.
    """

    crc32: dict[str, str]
    passed: bool
    files: dict[str, str] | None = None
    failures: list[Checks] = []
    series: dict[str, KlSeries] = {}
    kl: float | None = None
    arithmetic: str | None = None


@dataclass(frozen=True)
class Accuracy:
    """What `verify` has found of a checkpoint. With no failure and no measurement, it has found nothing."""

    crc32: dict[str, str]
    """The checksums of the shards, as moeq.json records them."""
    files: dict[str, str]
    """The checksums of the config, the tokenizer and the other files that a loader reads."""
    failures: tuple[Checks, ...] = ()
    """Each failed verify that no later one, at least as strict, has cleared."""
    measurement: Measurement | None = None
    series: Mapping[str, KlSeries] = field(default_factory=dict)
    """The KLs on each text of the verify that gave `measurement`, which let the checkpoint be a baseline."""

    def after_pass(self, checks: Checks, measurement: Measurement | None) -> "Accuracy":
        """Return the findings after a verify that passed, which clears the failures that its `checks` cover.

        Earlier figures stay unless there are new ones.
        """
        standing = tuple(failure for failure in self.failures if not checks.covers(failure))
        return replace(self, failures=standing, measurement=measurement or self.measurement)

    def after_failure(self, checks: Checks, measurement: Measurement | None) -> "Accuracy":
        """Return the findings after a verify that failed. Earlier figures go, since they may no longer be true."""
        return Accuracy(self.crc32, self.files, tuple(dict.fromkeys([*self.failures, checks])), measurement)

    def to_bytes(self) -> bytes:
        """Return the bytes of moeq-accuracy.json."""
        failures, series = list(self.failures), dict(self.series)
        status = _Status(crc32=self.crc32, passed=not failures, files=self.files, failures=failures, series=series)
        figures = self.measurement.model_dump() if self.measurement else {}
        return json_bytes(status.model_dump(exclude={"kl", "arithmetic"}) | figures)


def file_checksums(folder: Path) -> dict[str, str]:
    """Return the CRC-32 of each file that a loader reads, the shards aside."""
    try:
        return {name: crc32_of(folder / name) for name in inference_files(folder)}
    except OSError as error:
        raise MoeqError(f"Cannot read {error.filename}: {error.strerror}.") from None


def read_accuracy(folder: Path, record: Record) -> Accuracy:
    """Return what `verify` found of the bytes now in `folder`. A file that verify did not write is refused.

    A failure stands while the shards are the same, so that an edit of the config does not clear it.
    Figures stand only while the loader's files are the same too, and only if they name their arithmetic.
    """
    path, files = folder / ACCURACY, file_checksums(folder)
    if not os.path.lexists(path):
        return Accuracy(record.shards, files)
    saved = read_json(path)
    try:
        status = _Status.model_validate(saved)
        is_current = status.files == files and status.arithmetic is not None
        measurement = Measurement.model_validate(saved) if is_current else None
    except ValidationError:
        raise MoeqError(f"{ACCURACY} is not as `moeq verify` wrote it. Move it away, and run that again.") from None
    if status.crc32 != record.shards:
        return Accuracy(record.shards, files)
    if status.passed or status.failures:
        return Accuracy(record.shards, files, tuple(status.failures), measurement, status.series if is_current else {})
    # The first release recorded a failure only for --max-kl, and did not say what the limit or the other model was.
    return Accuracy(record.shards, files, (Checks(with_source=True, whole_model=True, max_kl=status.kl),))


def write_accuracy(folder: Path, accuracy: Accuracy) -> None:
    """Replace moeq-accuracy.json in one step.

    Call `read_accuracy` first, which refuses a file that is not verify's own.
    """
    path, draft = folder / ACCURACY, folder / f".{ACCURACY}.{uuid.uuid4().hex}"
    if path.is_symlink():
        raise MoeqError(f"{ACCURACY} is a link, and verify writes through none. Remove the link.")
    try:
        try:
            draft.write_bytes(accuracy.to_bytes())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise MoeqError(f"{ACCURACY} cannot be written: {error.strerror}.") from None
