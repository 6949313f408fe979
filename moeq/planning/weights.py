"""The weights that an engine holds on each GPU, and those of them that it reads for one token."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER
from moeq.checkpoint.reader import Checkpoint
from moeq.families import layer_config
from moeq.families.roles import ABSORBED, DENSE_ROLES, EMBEDDING, KV_PROJECTIONS, REPLICATED, Role, role_of
from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.elements import BF16, E4M3, FP32
from moeq.formats.layouts.shapes import round_up
from moeq.formats.moe import ExpertShape, channel_blocks, rank_channels
from moeq.formats.schemes import PLAIN, QuantSpec, Scheme
from moeq.planning.heads import KV_HEAD_KEYS, MOST_GPUS, attention_config, first_count
from moeq.planning.outputs import Output
from moeq.planning.server import Server

UNQUANTIZED = QuantSpec(BF16)
PREDICTION_WORDS = ("mtp", "nextn")
"""The words of `BESIDE_THE_MODEL` that mark a multi-token prediction layer, which engines load only when asked."""
ALSO_DIVIDED = ("in_proj", "out_proj", "in_proj_qkv", "in_proj_qkvz", "gate_proj", "wq_du", "wo_ud")
"""The large modules of no dense role that ranks divide too, such as those of a state-space layer."""


class Held(NamedTuple):
    """The bytes of weights on one GPU."""

    total: int
    per_token: int


@dataclass(frozen=True)
class Module:
    """How an engine holds a module outside the routed experts."""

    unquantized_bytes: int
    most_shares: int
    """The most pieces that ranks cut the module into. Beyond that they hold copies."""
    is_read: bool
    """Whether each token reads all of it, as none does of an embedding or a tower."""


class ModelWeights:
    """The parts of a model that an engine loads, whatever their schemes."""

    def __init__(self, source: Checkpoint) -> None:
        self.config = attention_config(source.config)
        self._stack = source.layers[0].decoder_prefix.rstrip(".0123456789")
        self.top_k = {
            layer.name: layer_config(source.config, layer.index).integer("num_experts_per_tok", layer.shape.count)
            for layer in source.layers
            if self._is_loaded(layer.name)
        }
        """The experts that a token visits, for each MoE layer that is loaded."""
        loaded = [layer.shape for layer in source.layers if layer.name in self.top_k]
        self.expert_weights = sum(shape.count * shape.weights_each for shape in loaded)
        shapes = source.other_shapes
        has_head = any(role_of(name.removesuffix(".weight")) == Role.HEAD for name in shapes)
        self.modules: dict[str, Module] = {}
        for tensor in filter(self._is_loaded, shapes):
            name, shape = tensor.removesuffix(".weight"), shapes[tensor]
            nbytes = _unquantized_bytes(source, tensor, shape)
            self.modules[name] = Module(nbytes, self._most_shares(name, shape), self._is_read(name, has_head))

    def held(self, output: Output, server: Server, served: dict[Scheme, Scheme], tp: int) -> Held:
        """Return what the fullest of `tp` GPUs holds of an output, whose experts are computed in `served` schemes."""
        experts, others = self._experts(output, server, served, tp), self._others(output, server, served, tp)
        return Held(experts.total + others.total, experts.per_token + others.per_token)

    def _experts(self, output: Output, server: Server, served: dict[Scheme, Scheme], tp: int) -> Held:
        total = per_token = 0
        layers = Counter((output.manifest.layers[name], top_k) for name, top_k in self.top_k.items())
        for (codec, top_k), count in layers.items():
            scheme = served[codec.scheme]
            share = _rank_share(codec.shape, codec.scheme, output, server, tp)
            spec = UNQUANTIZED if _is_widened(scheme, server) or not scheme.quantized else scheme.weights
            each = sum(spec.stored_bits(*matrix) for matrix in share.matrices) // 8
            each += sum(share.bias.packed_bytes(rows) for rows, _ in share.matrices) if share.bias else 0
            total += count * share.count * each
            per_token += count * top_k * each * share.count // codec.shape.count
        return Held(total, per_token)

    def _others(self, output: Output, server: Server, served: dict[Scheme, Scheme], tp: int) -> Held:
        stored: Counter[str] = Counter()
        for name, tensor in output.manifest.tensors.items():
            stored[name.rpartition(".")[0]] += tensor.nbytes
        widens_all = _is_widened(served[output.scheme], server)
        total = per_token = 0
        for name, module in self.modules.items():
            scheme, widened = output.manifest.linears.get(name), module.unquantized_bytes
            if scheme is None or widens_all or (output.kernel_ready and scheme.weights.element != E4M3):
                read = held = widened
            elif name.endswith(ABSORBED):  # a widened copy serves decoding
                read, held = widened, widened + stored[name]
            else:
                read = held = stored[name]
            shares = min(tp, module.most_shares)
            total += held // shares
            per_token += read // shares if module.is_read else 0
        return Held(total, per_token)

    def _is_loaded(self, name: str) -> bool:
        if beside := BESIDE_THE_MODEL.search(name):
            return beside[2] not in PREDICTION_WORDS
        number, layers = LAYER_NUMBER.search(name), first_count(self.config, "num_hidden_layers")
        return not (number and layers and name.startswith(self._stack) and int(number[1]) >= layers)

    def _most_shares(self, name: str, shape: tuple[int, ...]) -> int:
        leaf = name.rpartition(".")[2]
        if len(shape) < 2 or BESIDE_THE_MODEL.search(name):
            return 1
        role = role_of(name)
        if role == Role.ATTENTION and leaf in KV_PROJECTIONS:
            return first_count(self.config, *KV_HEAD_KEYS) or 1
        is_divided = role in (*DENSE_ROLES, Role.HEAD) or EMBEDDING.search(name) or leaf in ALSO_DIVIDED
        return MOST_GPUS if is_divided and leaf not in REPLICATED else 1

    def _is_read(self, name: str, has_head: bool) -> bool:
        """Return whether each token reads a whole module. An embedding is the head too, where there is no other."""
        return not BESIDE_THE_MODEL.search(name) and not (has_head and EMBEDDING.search(name))


def _unquantized_bytes(source: Checkpoint, tensor: str, shape: tuple[int, ...]) -> int:
    """Return a tensor's size as it is stored, but in 16 bits if it is quantized or the whole model is float32."""
    if tensor.removesuffix(".weight") in source.linears or source.layers[0].scheme == PLAIN[FP32]:
        return BF16.packed_bytes(math.prod(shape))
    return source.tensors[tensor].nbytes


def _is_widened(served: Scheme, server: Server) -> bool:
    return server.engine.widens_weights and served.activations is None


def _rank_share(shape: ExpertShape, scheme: Scheme, output: Output, server: Server, tp: int) -> ExpertShape:
    """Return the number and the padded sizes of the experts that the fullest rank holds of a layer."""
    if output.kernel_ready:  # the plug-in cuts between blocks, and shares out the experts where those are too few
        cuts = max(size for size in range(1, channel_blocks(shape.intermediate, scheme) + 1) if tp % size == 0)
        widest = len(rank_channels(shape.intermediate, scheme, cuts)[0])
        share = replace(shape, count=math.ceil(shape.count * cuts / tp), intermediate=widest)
    else:
        share = replace(shape, intermediate=math.ceil(shape.intermediate / tp))

    if multiples := server.engine.padding_for(output.traits.format, scheme, server.chip):
        hidden, intermediate = map(round_up, (share.hidden, share.intermediate), multiples)
    elif (kernel := server.target.kernel(scheme)) and not is_blocked(scheme):  # engines cut blocks, or refuse to
        hidden, intermediate = kernel.padded(scheme, share)
    else:
        return share
    return replace(share, hidden=hidden, intermediate=intermediate)
