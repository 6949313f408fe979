"""A checkpoint's linear modules outside the routed experts, in groups that read one input and have one role."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, natural_order
from moeq.checkpoint.reader import Checkpoint
from moeq.families import language_config
from moeq.families.roles import EMBEDDING, JOINED, Role, is_known_attention, role_of
from moeq.formats.dtypes import WEIGHT_ELEMENTS


@dataclass(frozen=True)
class ModuleGroup:
    """The matrices that engines run as one matmul, such as q, k and v, or a single one.

    They get one scheme, and share their input's scale and any scale that covers a whole matrix.
    """

    modules: tuple[str, ...]
    """The modules' full names, in the order in which engines join their rows."""
    shapes: tuple[tuple[int, int], ...]
    """The outputs and inputs of each module."""
    role: Role
    layer: int | None
    """The index of the decoder layer that holds the modules, or None for a head, a tower or a prediction layer."""

    def __str__(self) -> str:
        return " with ".join([self.modules[0], *self.leaves[1:]])

    @property
    def sees_text(self) -> bool:
        """Whether the modules run in a forward pass over text, as those of a tower or a prediction layer do not."""
        return self.layer is not None or self.role == Role.HEAD

    @property
    def leaves(self) -> list[str]:
        """The last part of each module's name, such as `q_proj`."""
        return [module.rpartition(".")[2] for module in self.modules]


def module_groups(checkpoint: Checkpoint) -> list[ModuleGroup]:
    """Return the groups of all linear modules outside the routed experts, quantized or not, in the model's order."""
    shapes = _linear_shapes(checkpoint)
    blocks: dict[str, dict[str, str]] = {}
    for module in sorted(shapes, key=natural_order):
        block, _, leaf = module.rpartition(".")
        blocks.setdefault(block, {})[leaf] = module

    groups = []
    for block, by_leaf in blocks.items():
        layer = _decoder_layer(checkpoint, block)
        for modules in _joined(by_leaf):
            role = role_of(modules[0])
            is_outside = BESIDE_THE_MODEL.search(block) or (layer is None and role != Role.HEAD)
            if is_outside or (role == Role.ATTENTION and not is_known_attention(by_leaf)):
                role = Role.OTHER
            groups.append(ModuleGroup(modules, tuple(shapes[module] for module in modules), role, layer))
    return groups


def _linear_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    """Return the outputs and inputs of each module that is quantized, or that has a matrix and is no embedding."""
    shapes = {module: linear.shape for module, linear in checkpoint.linears.items()}
    for name in checkpoint.others:
        tensor, module = checkpoint.tensors[name], name.removesuffix(".weight")
        is_matrix = name != module and len(tensor.shape) == 2 and tensor.dtype in WEIGHT_ELEMENTS and tensor.nbytes
        if is_matrix and not EMBEDDING.search(module):
            shapes[module] = tensor.shape[0], tensor.shape[1]
    return shapes


def _joined(by_leaf: Mapping[str, str]) -> Iterator[tuple[str, ...]]:
    """Yield the modules of one block, which are given by the last parts of their names, as engines join them."""
    left = dict(by_leaf)
    for leaves in JOINED:
        if modules := tuple(left.pop(leaf) for leaf in leaves if leaf in left):
            yield modules
    yield from ((module,) for module in left.values())


def _decoder_layer(checkpoint: Checkpoint, name: str) -> int | None:
    """Return the index of the layer that holds `name`, if it is in the experts' stack and no prediction layer."""
    number, first = LAYER_NUMBER.search(name), checkpoint.layers[0].name
    in_experts = LAYER_NUMBER.search(first)
    if number is None or in_experts is None or name[: number.start(1)] != first[: in_experts.start(1)]:
        return None
    count = language_config(checkpoint.config).get("num_hidden_layers")
    return None if type(count) is int and int(number[1]) >= count else int(number[1])
