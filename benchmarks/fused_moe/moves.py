"""The ways in which the search changes a plan. Each move lists the plans to try next."""

from dataclasses import replace

from moeq.runtime.backends.triton.tiles import Tile, fit
from moeq.runtime.device_caps import H100

FEW_ROWS = [  # channels, depth, warps, stages
    (64, 128, 4, 4),
    (64, 128, 4, 7),
    (64, 256, 4, 3),
    (64, 256, 4, 5),
    (64, 512, 4, 3),
    (128, 128, 4, 4),
    (128, 128, 8, 5),
    (128, 256, 4, 3),
    (128, 256, 8, 4),
]
MANY_ROWS = [  # tokens, channels, warps, stages, and other settings
    (64, 128, 4, 4, {}),
    (64, 256, 4, 3, {}),
    (128, 64, 4, 3, {}),
    (128, 128, 4, 3, {}),
    (128, 128, 8, 3, {"registers": 128}),
    (128, 256, 8, 4, {}),
    (256, 64, 4, 3, {}),
    (256, 128, 8, 4, {}),
    (64, 128, 4, 3, {"tokens_left": True}),
    (128, 128, 4, 3, {"tokens_left": True}),
    (128, 256, 8, 4, {"tokens_left": True}),
]


def sizes(tile, matmul, rows):
    """The same few for all shapes, so that they share what is compiled."""
    if rows < 32:
        for channels, depth, warps, stages in FEW_ROWS:
            yield replace(tile, channels=channels, depth=depth, warps=warps, stages=stages)
        yield replace(tile, tma=not tile.tma)
        return
    depth = 64 if matmul.operand == "bf16" else 128
    for tokens, channels, warps, stages, others in MANY_ROWS:
        if tokens <= 2 * rows and ("tokens_left" not in others or matmul.form.codec == "plain"):
            short = 0 if "tokens_left" in others else max(tokens // 4, 32)
            yield Tile(
                tokens, channels, depth, warps, stages, span=tile.span, short=short, tma=True, rescale=True, **others
            )


def shares(tile, matmul, rows):
    for split in (1, 2, 3, 4, 7) if rows <= 4 else ():
        yield replace(tile, split=split, span=1)
    for span in (1, 2, 4, 7, 14) if matmul.columns <= 4096 else ():
        yield replace(tile, span=span, split=1)


def details(tile, matmul, rows):
    yield replace(tile, stages=tile.stages - 1)
    yield replace(tile, stages=tile.stages + 1)
    if rows < 32:
        yield replace(tile, tokens=48 - tile.tokens, short=0)
        yield replace(tile, tma=not tile.tma)
        return
    yield replace(tile, depth=tile.depth * 2, stages=max(tile.stages - 1, 3))
    yield replace(tile, depth=tile.depth // 2, stages=tile.stages + 2)
    for short in (0, tile.tokens // 4, tile.tokens // 2):
        yield replace(tile, short=short)


def on_each_side(change):
    def move(plan, info, rows):
        for side in ("first", "second"):
            matmul = getattr(info, side)
            for tile in change(getattr(plan, side), matmul, rows):
                if sensible(tile := fit(tile, matmul, H100), matmul):
                    yield replace(plan, **{side: tile})

    return move


def prefetches(plan, info, rows):
    for mebibytes in () if plan.sort else (0, 2, 4, 8, 16, 32):
        yield replace(plan, prefetch_first=mebibytes)
        yield replace(plan, prefetch_second=mebibytes)


def sensible(tile, matmul):
    """Whether the sums and the unpacked weights fit in registers, and each warp has rows of its own."""
    threads = 32 * tile.warps
    sums = tile.tokens * tile.channels // threads * (2 if matmul.step and not tile.rescale else 1)
    unpacked = 0 if matmul.form.codec == "plain" else tile.channels * tile.depth // threads
    return (
        sums <= (64 if tile.registers else 128)
        and unpacked <= (256 if sums <= 32 else 128)
        and (tile.tokens if tile.tokens_left else tile.channels) >= 16 * tile.warps
        and (tile.short == 0 or (64 if tile.tokens_left else 16) <= tile.short < tile.tokens)
        and tile.stages >= 2
        and tile.depth >= 64
    )


MOVES = {
    "sizes": on_each_side(sizes),
    "shares": on_each_side(shares),
    "prefetches": prefetches,
    "details": on_each_side(details),
}
