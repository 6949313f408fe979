"""The module whose import makes transformers' `from_pretrained` load every checkpoint that moeq writes.

Registering a quantization method is not enough: most outputs name a standard one, for the engines' sake, and
transformers would misread some of those, so their config makes it raise. Hence `from_pretrained` is wrapped, and
passes on whatever moeq did not write.
"""

from transformers import PreTrainedModel

from moeq.integrations.from_pretrained import from_pretrained as _from_pretrained

__all__: list[str] = []

PreTrainedModel.from_pretrained = classmethod(_from_pretrained)
