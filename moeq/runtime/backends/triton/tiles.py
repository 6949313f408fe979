"""Tile sizes: measured ones for known shapes on an H100, and a rule for the rest. Nothing is tuned at run time."""

import json
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import triton

from moeq.runtime.backends.triton.packing import Form
from moeq.runtime.device_caps import DeviceCaps

TUNED = {"sm_90": Path(__file__).parent / "configs" / "h100.json"}
"""The file of measured plans for each architecture, written by benchmarks/fused_moe/tune.py."""


@dataclass(frozen=True)
class Tile:
    tokens: int
    channels: int
    depth: int
    warps: int = 4
    stages: int = 3
    split: int = 1
    """Programs that share each sum's columns."""
    span: int = 1
    """Tiles of channels that a program does in one pipeline."""
    short: int = 0
    """An expert's last tile takes this height if that is enough."""
    tokens_left: bool = False
    tma: bool = False
    rescale: bool = False
    """Scale the running sums between groups, not each group's own: half the registers."""
    registers: int | None = None
    """A cap that lets two programs share a processor."""


@dataclass(frozen=True)
class Plan:
    first: Tile
    second: Tile
    sort: bool = True
    overlap: bool = True
    """Launch each kernel while the one before it still runs."""
    prefetch_first: int = 0
    prefetch_second: int = 0
    """Without sorting: MiB of a matmul's weights that go to L2 while the kernel before it runs."""


@dataclass(frozen=True)
class Matmul:
    """One projection of a layer, [channels, columns] after padding."""

    form: Form
    operand: str
    x_group: int
    weight_bits: int
    channels: int
    columns: int

    @property
    def kind(self) -> str:
        return f"{self.form.codec} {self.weight_bits} {self.form.scales} {self.operand}"

    @property
    def step(self) -> int:
        """The most columns that can be summed before a scale must be applied; 0 for any number."""
        return min(filter(None, (self.x_group, 0 if self.form.folded else self.form.group)), default=0)


def fit(tile: Tile, matmul: Matmul, caps: DeviceCaps) -> Tile:
    """`tile`, changed as little as this matmul and this GPU demand."""
    plain = matmul.form.codec == "plain"
    depth = min(tile.depth, matmul.step or tile.depth, triton.next_power_of_2(matmul.columns))
    steps = triton.cdiv(matmul.columns, depth)
    tile = replace(
        tile,
        depth=depth,
        split=triton.cdiv(steps, triton.cdiv(steps, tile.split)),
        tokens_left=tile.tokens_left and plain,
        tma=tile.tma and caps.has_tma,
        rescale=tile.rescale and matmul.step > 0 and matmul.operand == "e4m3",
    )
    while shared_bytes(tile, matmul) > caps.shared_bytes:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 2 else replace(tile, channels=tile.channels // 2)
    return tile


def shared_bytes(tile: Tile, matmul: Matmul) -> int:
    x_bits = 16 if matmul.operand == "bf16" else 8
    stage = (tile.tokens * x_bits + tile.channels * matmul.weight_bits) * tile.depth // 8
    scales = (tile.channels * max(tile.depth // 16, 4) if matmul.form.group else 0) + 4 * tile.tokens * bool(
        matmul.x_group
    )
    return tile.stages * (stage + scales) + 1024


def shape_key(first: Matmul, second: Matmul, experts: int) -> str:
    return f"{first.kind} {experts}x{first.channels}x{second.channels}"


def to_text(plan: Plan) -> str:
    """As in `tokens=16 channels=64 depth=128 tma=1 | tokens=16 ... | sort=0`, without the defaults."""
    settings = [
        [
            f"{f.name}={value:d}"
            for f in fields(part)
            if isinstance(value := getattr(part, f.name), int) and value != f.default
        ]
        for part in (plan.first, plan.second, plan)
    ]
    return " | ".join(map(" ".join, settings)).strip()


def from_text(text: str) -> Plan:
    first, second, rest = (
        _settings(part, kind) for part, kind in zip(text.split("|"), (Tile, Tile, Plan), strict=True)
    )
    return Plan(Tile(**first), Tile(**second), **rest)


def _settings(text: str, kind: type) -> dict[str, Any]:
    flags = {field.name for field in fields(kind) if field.type is bool}
    pairs = (setting.split("=") for setting in text.split())
    return {name: value == "1" if name in flags else int(value) for name, value in pairs}


@cache
def _tuned(arch: str) -> dict[str, dict[str, str]]:
    """The measured plans for an architecture, by shape and then by number of slots."""
    return json.loads(TUNED[arch].read_text()) if arch in TUNED else {}


@cache
def plan_for(first: Matmul, second: Matmul, experts: int, slots: int, caps: DeviceCaps) -> Plan:
    plan = _by_rule(first, second, experts, slots, caps)
    for tuned_slots, saved in _tuned(caps.arch).get(shape_key(first, second, experts), {}).items():
        if 0.7 * int(tuned_slots) < slots <= 1.2 * int(tuned_slots):
            plan = from_text(saved)
    tiles = fit(plan.first, first, caps), fit(plan.second, second, caps)
    return replace(plan, first=tiles[0], second=tiles[1], overlap=plan.overlap and caps.has_pdl)


def _by_rule(first: Matmul, second: Matmul, experts: int, slots: int, caps: DeviceCaps) -> Plan:
    """What the search finds for most shapes."""
    rows = slots / experts
    tokens = min(max(triton.next_power_of_2(int(rows + 2 * rows**0.5)), 16), 128)  # few experts get more by chance
    if tokens > 32:
        return Plan(_tile_for_arithmetic(first, tokens, rows), _tile_for_arithmetic(second, tokens, rows))
    tiles = [_tile_for_bandwidth(matmul, tokens, min(slots, experts), caps) for matmul in (first, second)]
    return Plan(tiles[0], tiles[1], sort=slots > max(experts // 4, 2), prefetch_second=4)


def _tile_for_bandwidth(matmul: Matmul, tokens: int, busy_experts: int, caps: DeviceCaps) -> Tile:
    depth = 128 if matmul.weight_bits == 16 else 256
    programs = busy_experts * matmul.channels // 64
    split = min(triton.next_power_of_2(2 * caps.num_sms // programs or 1), max(matmul.columns // 1024, 1))
    span = 4 if matmul.columns <= 512 and programs > 32 * caps.num_sms else 1
    return Tile(tokens, 64, depth, stages=4, split=split, span=span)


def _tile_for_arithmetic(matmul: Matmul, tokens: int, rows: float) -> Tile:
    plain, depth = matmul.form.codec == "plain", 64 if matmul.operand == "bf16" else 128
    tile = Tile(tokens, 128, depth, span=4 if matmul.columns <= 1024 and rows >= 128 else 1, tma=True, rescale=True)
    if tokens == 64:
        return replace(tile, stages=4)
    if matmul.step and matmul.operand != "e4m3":  # each group's sums take registers beside the running ones
        return replace(tile, warps=8, stages=4, short=32)
    if plain and rows >= 128 and matmul.columns > 1024 and matmul.form.scales in ("none", "block"):
        tile = replace(tile, channels=256, warps=8, stages=4)
    return replace(tile, tokens_left=True) if plain and matmul.x_group else replace(tile, short=32)
