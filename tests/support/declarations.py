"""For tests that hold verify's reading of a declaration against that of the format's own library."""

import json

from moeq.checkpoint.reader import Checkpoint
from moeq.verification.declaration.check import declaration_problems


def is_faulted(folder, quantization_config, engine):
    """Whether verify says that `engine` misreads the checkpoint, once it has been given that config."""
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return any(engine in problem.partition(":")[0] for problem in declaration_problems(Checkpoint.open(folder)))
