"""What the upload's tests share."""

import json

from moeq.checkpoint.accuracy import Checks, Measurement, read_accuracy, write_accuracy
from moeq.checkpoint.record import read_record

REPO, SOURCE = "me/tiny-fp8", "maker/tiny-moe"
WRITES = "/repos/create|/preupload/|/lfs/|/commit/"


def weights(files):
    return {name: data for name, data in files.items() if ".safetensors" in name}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def everything_sent(hub):
    """All that the Hub was told, with the files decoded."""
    return b"".join([*hub.repos[REPO].files.values(), *(repr(request).encode() for request in hub.requests)])


def verified(checkpoint, failure=None, **changes):
    """Leaves what a verify would, with made-up figures."""
    figures = dict.fromkeys(Measurement.model_fields, 0.0625)
    figures |= {"text": "a.txt", "tokens": 4096, "weights_only": False}
    figures |= {"engine": None, "hardware": None, "arithmetic": "fp8-channel with FP8 activations"}
    figures |= {"on_calibration_text": False, "source_is_quantized": False}
    measurement, before = Measurement(**figures | changes), read_accuracy(checkpoint, read_record(checkpoint))
    after = before.after_failure(failure, measurement) if failure else before.after_pass(Checks(), measurement)
    write_accuracy(checkpoint, after)
