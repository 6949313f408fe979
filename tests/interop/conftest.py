import pytest

collect_ignore = ["engines"]  # each needs its engine on the path, in a process of its own: see `make interop`


@pytest.fixture
def without_moeq_hf(monkeypatch):
    """Undoes what importing `moeq.hf` did to transformers."""
    from transformers import AutoConfig, PreTrainedModel
    from transformers.quantizers import AutoQuantizationConfig

    wrapped = {PreTrainedModel: "from_pretrained", AutoConfig: "from_pretrained", AutoQuantizationConfig: "from_dict"}
    for owner, name in wrapped.items():
        monkeypatch.setattr(owner, name, classmethod(getattr(owner, name).__wrapped__))
