"""Any wrong argument of a public function is a MoeqError that names it."""

import inspect

import numpy as np
import pytest

import moeq
from moeq import api

FUNCTIONS = [getattr(api, name) for name in moeq.__all__ if hasattr(api, name)]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("wrong", [object(), [None], {1}, 1j], ids=lambda wrong: type(wrong).__name__)
def test_each_argument_is_checked_before_anything_is_done(function, wrong):
    parameters = inspect.signature(function).parameters
    required = {name: "x" for name, one in parameters.items() if one.default is one.empty and name != "checkpoints"}
    for name in parameters:
        with pytest.raises(moeq.MoeqError, match=f"moeq.{function.__name__}: {name} is .*, but must be") as raised:
            function(wrong) if name == "checkpoints" else function(**required | {name: wrong})
        assert raised.value.code == "invalid_argument"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moeq.verify("x", maxkl=1), "no keyword 'maxkl'. Did you mean max_kl?"),
        (lambda: moeq.convert("x"), "missing a required argument: 'output'"),
        (lambda: moeq.inspect("x", "main"), "too many positional arguments"),
        (lambda: moeq.inspect(None), "model is None"),
        (lambda: moeq.verify("x", tokens=1.5), "tokens is 1.5, but must be int"),
        (lambda: moeq.upload("x", "me/x", include="*.md"), r"include is '\*.md', but must be Sequence\[str\]"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(call, message):
    with pytest.raises(moeq.MoeqError, match=message):
        call()


def test_a_dictionary_is_a_recipe_and_numpy_gives_numbers(tiny, tmp_path):
    summary = moeq.quantize(tiny, tmp_path / "out", recipe={"scheme": "w4a16"}, group_size=np.int64(32), dry_run=True)
    assert summary["schemes"] == {"w4a16 (groups of 32)": 2}


def test_every_public_name_is_there():
    assert all(getattr(moeq, name).__name__ == name for name in moeq.__all__)
