"""What an engine's kernel computes with, where that is not what the checkpoint's scheme says."""

from dataclasses import KW_ONLY, dataclass, replace

from moeq.formats.elements import E8M0
from moeq.formats.schemes import QuantSpec, Scheme, identify


@dataclass(frozen=True)
class Arithmetic:
    """The operands of the kernel that an engine picks for a row of the support table. An empty field matches all."""

    activations: QuantSpec | None
    """The spec that the kernel rounds activations to, or None if it leaves them in 16 bits."""
    _: KW_ONLY
    weights: QuantSpec | None = None
    """The spec that the engine rounds the stored weights to as it loads them, or None if it keeps them."""
    chips: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    from_tokens: int = 0
    """The size of a batch below which the kernel leaves activations in 16 bits."""

    def holds_for(self, model_type: str, chip: str) -> bool:
        return (not self.chips or chip in self.chips) and (not self.model_types or model_type in self.model_types)

    def apply(self, stored: Scheme) -> Scheme:
        """Return the scheme that is computed from a `stored` one, under the name of the most similar preset."""
        weights = self.weights or stored.weights
        if (weights, self.activations) == (stored.weights, stored.activations):
            return stored
        return replace(
            stored, name=identify(weights, self.activations).name, weights=weights, activations=self.activations
        )

    def __str__(self) -> str:
        """Return the operands in words, such as "MXFP8 activations"."""
        text = _activations_text(self.activations)
        if self.from_tokens:
            text += f" from {self.from_tokens} tokens a batch"
        if self.weights and self.weights.scale:
            text += f" and weights rounded again for {self.weights.scale.name.upper()} scales"
        return text


def _activations_text(spec: QuantSpec | None) -> str:
    if spec is None:
        return "16-bit activations"
    name = f"{'INT' if spec.element.is_integer else 'FP'}{spec.element.bits}"
    if spec.scale == E8M0 and spec.block == (1, 32):
        return f"MX{name} activations"
    if spec.scale is not None and spec.granularity == "group":
        return f"{name} activations under {spec.scale.name.upper()} scales"
    return f"{name} activations"
