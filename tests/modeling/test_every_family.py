import pytest
import torch

from moeq.checkpoint.reader import Checkpoint
from moeq.integrations.transformers_loader import load_pretrained
from moeq.modeling.config import language_model_class, plain_config
from moeq.modeling.layerwise import LayerwiseModel
from tests.support.models import MODEL_TYPES, tiny_model

WINDOWS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}  # logits of unit size, from sums of a few hundred products in another order


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_logits_equal_those_of_the_model_that_was_saved(model_type, tmp_path):
    saved = tiny_model(model_type, tmp_path, experts=4, dtype=torch.float32)
    expected, checkpoint = saved(input_ids=WINDOWS, use_cache=False).logits, Checkpoint.open(tmp_path)

    model = LayerwiseModel(checkpoint)
    with model.start(WINDOWS) as run:
        chunks = list(run.logits(chunk_tokens=12))
    assert len(chunks) == 2
    for chunk in chunks:
        torch.testing.assert_close(chunk.values, expected.flatten(0, 1)[chunk.tokens], **FLOAT32)

    with model.start(WINDOWS, run.hidden_states) as restarted:
        assert torch.equal(next(restarted.logits(chunk_tokens=12)).values, chunks[0].values)

    model_class, config = language_model_class(plain_config(checkpoint))
    whole = load_pretrained(model_class, checkpoint, config, dtype=torch.float32)
    torch.testing.assert_close(whole(input_ids=WINDOWS, use_cache=False).logits, expected, **FLOAT32)
