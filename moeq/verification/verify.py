"""`moeq verify`: the checks in order of cost, always from the written files."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch

from moeq.checkpoint.accuracy import Checks, Measurement, file_checksums, read_accuracy, write_accuracy
from moeq.checkpoint.location import Location, cached_origin, locate
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD, damaged_shards, read_record
from moeq.device import choose_device
from moeq.display.verification import one_line
from moeq.errors import MoeqError, RunError
from moeq.verification import verdict
from moeq.verification.declaration.check import declaration_problems
from moeq.verification.layers.compare_experts import LayerComparison, real_text_problems
from moeq.verification.options import Options
from moeq.verification.result import VerifyResult, empty_result, without_infinities, without_paths
from moeq.verification.structure import side_files, tensors
from moeq.verification.structure.stored_values import StoredValues

log = logging.getLogger("moeq")

DEFAULT_TEXT_NAME = "moeq's model-written default text"


def verify_checkpoint(model: str | Path, revision: str | None, options: Options) -> VerifyResult:
    """Check a checkpoint, and leave the outcome beside it for `upload`."""
    verification = Verification(locate(model, revision), options)
    verification.check()
    verification.save()
    return verification.finished_result()


class Verification:
    """One run of `verify`, and what it has found so far."""

    def __init__(self, location: Location, options: Options) -> None:
        self.location, self.options = location, options
        self.record = read_record(location.folder)
        self.files_at_start = file_checksums(location.folder)
        self.checkpoint: Checkpoint | None = None
        self.source: Checkpoint | None = None
        self.text_sha256: str | None = None
        self.on_calibration_text = False
        self.failures: list[Checks] = []
        """For each problem that counts against the checkpoint, the least strict verify that would show it."""
        self.has_true_source = options.against is None
        """The other model is the recorded source, or has been shown to be an unquantized copy of it."""
        self.why_unmeasured = "the checks before that had failed"
        self.result = empty_result(location.model, options.quick)

    def check(self) -> None:
        """Make every check that the options ask for, as far as the earlier ones allow."""
        options = self.options
        self.checkpoint = self._open_checkpoint()
        if self.checkpoint is not None:
            if not options.quick:
                self._check_text()
            self.source = self._open_source()
            device = choose_device(options.device, worth_a_gpu=self.source is not None)
            self._check_files(self.checkpoint, torch.device(device))
            if options.tp * options.ep > 1 and not self.result["problems"]:
                self._check_parallel(self.checkpoint, device)
            if options.quick:
                self.why_unmeasured = "--quick was given"
            elif self.source is None:
                self.why_unmeasured = "the source is not at hand"
            elif not self.result["problems"]:
                self._run_whole_model(self.checkpoint, self.source, device)
        self._check_demands()

    def _fail(self, problems: Iterable[str], checks: Checks | None, of_files: bool = True) -> None:
        """Report problems. They count against the checkpoint if they need no source, or were found with its own."""
        if not (found := list(problems)):
            return
        self.result["problems"] += found
        if of_files:
            self.result["files_right"] = False
        if checks is not None and (self.has_true_source or not checks.with_source):
            self.failures.append(checks)

    def _open_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint. An output of moeq that cannot be opened has failed; any other is refused as input."""
        try:
            checkpoint = Checkpoint(self.location)
        except MoeqError as error:
            if self.record is None or isinstance(error, RunError):
                raise
            self._fail([str(error)], Checks())
            return None
        checkpoint.fetch()
        self.result["scheme"] = ", ".join(dict.fromkeys(str(layer.scheme) for layer in checkpoint.layers))
        self.result["format"] = checkpoint.format.name
        return checkpoint

    def _check_text(self) -> None:
        """Read the text before the long checks, so that a bad one is refused at once."""
        from moeq.modeling.text.digest import text_digest
        from moeq.modeling.text.files import VERIFY_TEXT

        self.text_sha256 = text_digest(self.options.text or VERIFY_TEXT)
        if self.record is not None and self.record.calibration_sha256 == self.text_sha256:
            self._warn_of_calibration_text()

    def _warn_of_calibration_text(self) -> None:
        self.on_calibration_text = True
        self.result["notes"].append("The text is the same one that calibrated the checkpoint, which flatters it.")
        log.warning("%s Give another --text.", self.result["notes"][-1])

    def _open_source(self) -> Checkpoint | None:
        """Return the model to compare with, or None if none was named and the recorded one is not at hand."""
        record, against = self.record, self.options.against
        if against is not None:
            is_recorded = record is not None and str(against) == record.source
            return Checkpoint.open(against, record.revision if record and is_recorded else None)
        if record is None:
            raise MoeqError(
                f"moeq did not write {self.location.model}, so its source is unknown. Give --against MODEL."
            )
        reason = "It was a local folder, whose path was not published."
        if record.source:
            try:
                return Checkpoint.open(record.source, record.revision)
            except MoeqError as error:
                reason = str(error)
        self.result["notes"].append(f"The source is not at hand. {reason} Give --against MODEL to compare values.")
        return None

    @property
    def _has_recorded_source(self) -> bool:
        if self.record is None or self.source is None:
            return False
        recorded, given = self.record, self.source.location
        return _origin(recorded.source, recorded.revision) == _origin(given.model, given.revision)

    def _check_files(self, checkpoint: Checkpoint, device: torch.device) -> None:
        """Make the quick checks. The checksums' problems come last, since the others say more of what is wrong."""
        stored = StoredValues(checkpoint, written_by_moeq=self.record is not None)
        differences = [] if self.source is None else self._compare(stored, self.source, device)
        self._fail(stored.problems(), Checks())
        self._fail(differences, Checks(with_source=True))
        self._fail(tensors.loading_problems(checkpoint), Checks())
        self._fail(declaration_problems(checkpoint), Checks())
        self._fail(side_files.unreadable_files(checkpoint), Checks())
        if self.record is not None:
            self._fail(damaged_shards(checkpoint.folder, self.record, checkpoint.shards), Checks())
            if self.source is None:
                self._fail(side_files.changed_since_written(checkpoint, self.record), Checks())

    def _compare(self, stored: StoredValues, source: Checkpoint, device: torch.device) -> list[str]:
        """Compare every tensor and file with the source's, and return the problems."""
        checkpoint, result = stored.checkpoint, self.result
        result["source"] = source.location.model
        self.has_true_source |= self._has_recorded_source
        if mismatches := tensors.layer_mismatches(checkpoint, source):
            return mismatches
        is_rtn = self.record is not None and self.record.method == "nearest" and self._has_recorded_source
        layers = LayerComparison(stored, source, device, rounded_nearest=is_rtn)
        result["layers"] = layers.run()
        result["backend"] = ", ".join(sorted(layers.backends))
        copies = side_files.FileComparison(checkpoint, source, self.record)
        copies.run()
        result["warnings"] += layers.warnings + copies.warnings
        result["notes"] += copies.notes
        if checkpoint.family is None:
            result["notes"].append(f"model_type {checkpoint.model_type!r} is not listed, so its router was not run.")
        problems = [
            *tensors.linear_problems(checkpoint, source, device),
            *layers.problems,
            *tensors.copy_problems(checkpoint, source),
            *copies.problems,
        ]
        if not problems and not _is_quantized(source):
            self.has_true_source = True
        return problems

    def _check_parallel(self, checkpoint: Checkpoint, device: str) -> None:
        from moeq.verification.parallel.compare_ranks import check_parallel

        tp, ep = self.options.tp, self.options.ep
        self._fail(check_parallel(checkpoint, tp, ep, device), Checks(tp=tp, ep=ep))
        self.result["notes"].append(f"Every layer was also run on {tp} tensor-parallel by {ep} expert-parallel ranks.")

    def _run_whole_model(self, checkpoint: Checkpoint, source: Checkpoint, device: str) -> None:
        from moeq.modeling.failures import ExpertsMismatch, UnsupportedModel
        from moeq.verification.whole_model.calibration_overlap import repeats_calibration
        from moeq.verification.whole_model.compare_models import compare_models

        options, result = self.options, self.result
        log.info("Running both models on the text, one layer at a time.")
        try:
            figures = compare_models(checkpoint, source, options.text, options.tokens, device, options.weights_only)
        except UnsupportedModel as error:
            self.why_unmeasured = "transformers has no class for this model or its tokenizer"
            result["notes"].append(f"Only the quick checks were made. {error}")
            return
        except ExpertsMismatch as error:  # it says nothing against the checkpoint, so `upload` is not told
            self.why_unmeasured = "moeq cannot run this model's experts"
            self._fail([str(error)], None, of_files=False)
            return
        except MoeqError:
            self._check_demands()  # a --max-kl that ended in an error has not been met
            self.save()
            for warning in result["warnings"]:
                log.warning("%s", one_line(warning))
            raise

        if self.record and not self.on_calibration_text and repeats_calibration(self.record, source, options):
            self._warn_of_calibration_text()
        checks = self._whole_model_checks(max_kl=None)
        for layer, row, real in zip(checkpoint.layers, result["layers"], figures.pop("layers"), strict=True):
            row["real_error"], row["real_experts"] = real["relative_error"], real["experts"]
            row["routing_changed"] = real["routing_changed"]
            self._fail(real_text_problems(layer, row, options.weights_only), checks, of_files=layer.scheme.static)
        result.update(cast(VerifyResult, figures))
        result["text"] = Path(options.text).name if options.text else DEFAULT_TEXT_NAME
        result["weights_only"] = bool(options.weights_only)
        if not math.isfinite(figures["kl"]):
            result["kl"], self.why_unmeasured = None, "the model's output is not finite"
            self._fail(["The model's output on the text is not finite."], checks, of_files=False)

    def _check_demands(self) -> None:
        """Fail if KL is above --max-kl, or if the options ask for figures and there are none."""
        kl, max_kl = self.result.get("kl"), self.options.max_kl
        if max_kl is not None and (kl is None or kl > max_kl):
            measured = "could not be measured" if kl is None else f"is {kl:.4g}"
            problem = f"KL from the source {measured}, and --max-kl is {max_kl:g}."
            self._fail([problem], self._whole_model_checks(max_kl), of_files=False)
        elif self.options.asks_for_figures and self.checkpoint is not None and self.source is None:
            problem = "A measurement on text was asked for, and that needs the source. Give --against MODEL."
            self._fail([problem], None, of_files=False)

    def _whole_model_checks(self, max_kl: float | None) -> Checks:
        return Checks(
            with_source=True,
            whole_model=True,
            with_activations=not self.options.weights_only,
            text_sha256=self.text_sha256,
            tokens=self.options.tokens,
            max_kl=None if max_kl == math.inf else max_kl,
        )

    def _passed_checks(self) -> Checks:
        """Return how strict this verify was, counting only what it did with the checkpoint's own source."""
        checks = Checks(with_source=self.source is not None and self.has_true_source)
        if checks.with_source and self.result.get("kl") is not None:
            checks = self._whole_model_checks(self.options.max_kl)
        return checks.model_copy(update={"tp": self.options.tp, "ep": self.options.ep})

    def _measurement(self) -> Measurement | None:
        if self.result.get("kl") is None or self.source is None or not self._has_recorded_source:
            return None
        caveats = {"on_calibration_text": self.on_calibration_text, "source_is_quantized": _is_quantized(self.source)}
        return Measurement.model_validate(without_infinities(self.result) | caveats)

    def save(self) -> None:
        """Bring moeq-accuracy.json up to date, and say so if a failure or the figures could not be recorded."""
        if self.record is None:
            return
        result, measurement = self.result, self._measurement()
        if not self._has_recorded_source and self.source is not None:
            unrecorded = "no figure" if self.has_true_source else "nothing that depends on it"
            result["notes"].append(f"--against is not the source that {RECORD} names, so {unrecorded} is recorded.")
        try:
            self._update_accuracy(measurement)
        except MoeqError as error:
            if self.failures:
                result["warnings"].append(f"This failure was not recorded, so `moeq upload` cannot know of it. {error}")
            elif self.location.hub_id is None:
                result["notes"].append(f"The result was not recorded for `moeq upload`. {error}")

    def _update_accuracy(self, measurement: Measurement | None) -> None:
        assert self.record is not None
        if self.location.hub_id is not None:
            raise MoeqError("Nothing is written to a checkpoint on the Hub.")
        accuracy = before = read_accuracy(self.location.folder, self.record)
        if accuracy.files != self.files_at_start and not self.failures:
            raise MoeqError("The checkpoint's files changed while they were being checked.")
        for failure in self.failures:
            accuracy = accuracy.after_failure(failure, measurement)
        if not self.result["problems"]:
            accuracy = accuracy.after_pass(self._passed_checks(), measurement)
        if accuracy != before:
            write_accuracy(self.location.folder, accuracy)

    def finished_result(self) -> VerifyResult:
        """Return the result with its verdict, as JSON can hold it and with no local path in its messages."""
        result = self.result
        for messages in (result["problems"], result["warnings"], result["notes"]):
            messages[:] = [without_paths(one, self.location.folder, self._local_paths()) for one in messages]
        result["passed"] = not result["problems"]
        result["verdict"] = {
            "headline": verdict.headline(result),
            "files": verdict.files_verdict(result, has_checksums=self.record is not None),
            "loss": self._loss(),
        }
        return without_infinities(result)

    def _loss(self) -> str:
        if self.result.get("kl") is None or self.source is None:
            loss = f"Not measured, since {self.why_unmeasured}."
        else:
            loss = verdict.measured_loss(self.result, _is_quantized(self.source))
            if self.on_calibration_text:
                loss += " The text calibrated the checkpoint, which flatters it."
        schemes = [layer.scheme.name for layer in self.checkpoint.layers] if self.checkpoint else []
        return f"{loss} {verdict.usual_loss(schemes, self.record.method if self.record else 'nearest')}".strip()

    def _local_paths(self) -> list[Path]:
        paths = [self.source and self.source.folder, self.record and self.record.source]
        if self.options.text:
            paths.append(Path(self.options.text).absolute())
        return [Path(path) for path in paths if path]


def _origin(model: str, revision: str | None) -> tuple[str, str | None]:
    """Return what identifies a model, the same for a Hub id and for its folder in the Hub cache."""
    return cached_origin(model) or (model, revision)


def _is_quantized(model: Checkpoint) -> bool:
    """Return whether a model's experts have been rounded: an output of moeq may hold such values as bf16."""
    return any(layer.scheme.quantized for layer in model.layers) or (model.folder / RECORD).exists()
