"""The errors that a failure inside transformers or torch becomes for the caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, is_out_of_memory

WITHOUT_THE_MODEL = "`verify --quick`, and `quantize` with no calibration, work without running the model."
"""The way out that a message gives when moeq cannot run a model."""


class UnsupportedModel(MoeqError):
    """The error for a model that transformers has no class for, or none that moeq can run.

    No other failure may be of this kind, since verify passes over it.
    """

    code = "unsupported_model"


class ExpertsMismatch(MoeqError):
    """The error for a model whose own experts compute something else than FusedMoE does."""

    code = UnsupportedModel.code


def raise_if_out_of_memory(error: BaseException | None) -> None:
    """Raise MemoryError if `error` is one of torch's ways to say that memory ran out."""
    if isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
        raise MemoryError(str(error)) from error


@contextmanager
def unsupported_on_failure(checkpoint: Checkpoint, verb: str, kind: type[MoeqError] = MoeqError) -> Iterator[None]:
    """Turn whatever transformers raises into a `kind` of error that names the model, or into MemoryError."""
    try:
        yield
    except (MoeqError, MemoryError):
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        cause = " ".join(str(error).split())[:300]
        raise kind(
            f"transformers {transformers.__version__} cannot {verb} {checkpoint.location.model} "
            f"({type(error).__name__}: {cause}). Restore the files that came with these weights, or install the "
            "transformers that the model's card names."
        ) from error
