"""The vendors' digests of their layouts, and each layout that has one, by its name."""

import json
from pathlib import Path

from moeq.formats.layouts.ascend import ASCEND_INT4_PACK
from moeq.formats.layouts.base import with_arguments
from moeq.formats.layouts.registry import layout_named
from moeq.formats.layouts.rocm import QUARK_INT4_PACK

GOLDENS = json.loads((Path(__file__).parents[1] / "data" / "layout-goldens.json").read_text())
OF_STANDARD_FORMATS = {layout.name: layout for layout in (QUARK_INT4_PACK, ASCEND_INT4_PACK)}
"""The layouts that no kernel-ready checkpoint records, and that are therefore not in the registry."""


def layout_of(golden):
    name = golden["layout"]
    arguments = {key: value for key, value in golden["args"].items() if key not in ("pad_to", "halves")}
    if name == "fastdeploy_w4afp8_scale":
        arguments = {"grouped": golden["in_shape"][2] > 1}
    return OF_STANDARD_FORMATS.get(name) or layout_named(with_arguments(name, **arguments) if arguments else name)


_LAYOUTS = [layout_of(golden) for golden in GOLDENS if golden["layout"] != "ascend_scale_bias"]
VENDOR_LAYOUTS = {layout.name: layout for layout in _LAYOUTS}
