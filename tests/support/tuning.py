"""A rig for `moeq tune` with no GPU: the interpreter gives the values, and a test says how long each config takes."""

from concurrent.futures import Future
from dataclasses import replace

from moeq.tuning.tune import Rig


def compiles(call):
    return finished(True)


def finished(result):
    future = Future()
    future.set_result(result)
    return future


def timer_of(microseconds, spoil=lambda config, tokens: False):
    """`microseconds` and `spoil` take a config and its tokens. A spoiled result has its last token doubled."""
    results = {}

    def timer(call, operations):
        key = call.func, *call.args
        if key not in results:
            results[key] = call()
        result = results[key].clone()
        if spoil(*call.args):
            result[-1] *= 2
        return microseconds(*call.args), result

    return timer


def with_stages(config, w13=None, w2=None):
    tiles = {"w13": w13, "w2": w2}
    return replace(config, **{name: replace(getattr(config, name), num_stages=n) for name, n in tiles.items() if n})


def fewer_stages(config, load):
    """A move to one stage, which no default has, in each matmul in turn."""
    yield with_stages(config, w13=1)
    yield with_stages(config, w2=1)


def one_stage_is_faster(config, tokens):
    return 100 - 20 * (config.w13.num_stages == 1) - 10 * (config.w2.num_stages == 1)


def cpu_rig(microseconds=one_stage_is_faster):
    return Rig("a stand-in", compiles, timer_of(microseconds), [fewer_stages])
