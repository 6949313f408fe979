"""A model as vLLM's weight loader leaves it, before any kernel is chosen, so that every format loads on a CPU."""

import atexit
import gc
from unittest import mock

from tests.support import vllm_cpu
from tests.support.engine_cases import starting_from_zeros

# isort: split

from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import base_loader

gc.freeze()  # vLLM collects garbage after each load, which would take a second among all that it has imported
atexit.register(gc.unfreeze)


def load_unprocessed(folder, **arguments):
    with (
        skip_checkpoint_backend_selection(),
        starting_from_zeros(),
        mock.patch.object(base_loader, "process_weights_after_loading"),
        vllm_cpu.loaded(folder, **arguments) as model,
    ):
        return model
