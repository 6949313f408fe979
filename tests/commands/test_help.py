"""Each command's help: the values that it lists, and its examples."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

import moeq
from moeq import api
from moeq.cli import COMMANDS, app
from moeq.commands.values import VALUES
from moeq.engines.chips import chips_named
from moeq.pipeline.recipe import load_recipe
from tests.support.command import run_moeq
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub

NEED_A_GPU = ("selftest", "tune")


def section(capsys, command, title):
    code, printed, _ = run_moeq(capsys, command, "--help")
    assert code == 0 and max(map(len, printed.splitlines())) <= 80
    return printed.partition(f"\n{title}:\n")[2].partition("\n\n")[0]


def test_every_example_runs_as_it_is_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_model("qwen3_moe", tmp_path / "Qwen/Qwen3-30B-A3B", 256, 512, experts=2, layers=1, tokenizer=True)
    Path("chats.jsonl").write_text(json.dumps({"text": "Where is my order? It was due on the 3rd. " * 6}))
    for name in NEED_A_GPU:
        monkeypatch.setattr(api, name, lambda *_, **__: sys.exit(0))  # the example is only parsed
    with stand_in_hub(tmp_path / "hf") as hub:
        for command in COMMANDS:
            examples = list(map(shlex.split, section(capsys, command, "Examples").splitlines()))
            assert examples and all(words[:2] == ["moeq", command] for words in examples)
            for words in examples:
                code, _, errors = run_moeq(capsys, *words[1:])
                assert code == 0 and "Better:" not in errors, (words, errors)
        assert hub.repos["team/Qwen3-30B-A3B-FP8"].private


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_lists_the_values_of_each_flag_that_takes_a_name(command, capsys):
    listed = set(re.split(r"[\s,]+", section(capsys, command, "Values")))
    for flag in typer.main.get_command(app).commands[command].params:
        if flag.name in ("scheme", "dense", "target", "gpu", "engine", "format", "method", "recipe", "device", "what"):
            assert {flag.metavar, *VALUES[flag.metavar]()} <= listed


def test_the_listed_values_are_accepted(capsys):
    assert all(chips_named(name) for name in VALUES["TARGET"]()) and "a100" in VALUES["TARGET"]()
    assert all(load_recipe(kv_cache=name).kv_cache == name for name in VALUES["CACHE"]())
    assert all(load_recipe(name).scheme for name in VALUES["RECIPE"]())
    help = next(
        flag.help for flag in typer.main.get_command(app).commands["quantize"].params if flag.name == "group_size"
    )
    assert {int(size) for size in re.findall(r"\d+", help)} == set(filter(is_group_size, range(1025)))


def is_group_size(size):
    try:
        return load_recipe(group_size=size).group_size == size
    except moeq.MoeqError:
        return False


def test_no_command_is_described_by_half_a_sentence(capsys):
    assert "..." not in run_moeq(capsys, "--help")[1].partition("Commands:")[2]
