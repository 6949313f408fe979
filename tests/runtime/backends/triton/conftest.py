import pytest
import torch


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Layers of real size take gigabytes, and other test processes need them too."""
    yield
    torch.cuda.empty_cache()
