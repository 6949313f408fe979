"""The roles of the linear modules outside the routed experts, and which of them engines join, by their names."""

import re
from collections.abc import Collection
from enum import StrEnum

from moeq.families.shared_experts import shared_expert_module


class Role(StrEnum):
    """What a linear module does in a model. A recipe's `modules` takes these names."""

    ATTENTION = "attention"
    DENSE = "dense"
    """A projection of an MLP that has no experts."""
    SHARED = "shared"
    HEAD = "head"
    ROUTER = "router"
    OTHER = "other"
    """Any other module, such as one of a tower, a prediction layer, a sparse indexer or a state-space layer."""


DENSE_ROLES = (Role.ATTENTION, Role.DENSE, Role.SHARED)
"""The roles that `--dense` quantizes."""

ATTENTION_INPUTS = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("wq", "wk", "wv"),
    ("wq_a", "wkv", "wkv_a_with_mqa"),
)
MLP_INPUTS = (("gate_proj", "up_proj"), ("w1", "w3"))
JOINED = (*ATTENTION_INPUTS, *MLP_INPUTS, ("in_proj_b", "in_proj_a"))
"""The modules that engines run as one matmul, in the order of its rows. Each set needs one scheme and one scale."""
ABSORBED = ("kv_b_proj", "wkv_b")
"""MLA's up-projection of the latent vector, which engines widen and fold into its neighbours, head by head."""
OUTPUTS = ("o_proj", "out_proj", "dense", "wo", "wo_b", "down_proj", "w2", "output_linear")
"""The modules that tensor-parallel ranks split by their inputs."""
KV_PROJECTIONS = ("k_proj", "v_proj", "wk", "wv")
REPLICATED = (*KV_PROJECTIONS, "q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv", "wkv_a_with_mqa")
"""The modules that ranks hold whole, or in whole heads that several ranks may share."""

PROJECTIONS = {
    Role.ATTENTION: {
        *(name for names in ATTENTION_INPUTS for name in names),
        *("qkv_proj", "Wqkv", "query_key_value", "in_proj_qkvz", "q_b_proj", "wq_b", *ABSORBED),
        *("o_proj", "out_proj", "dense", "wo", "wo_a", "wo_b"),
    },
    Role.DENSE: {*(name for names in MLP_INPUTS for name in names), "gate_up_proj", "down_proj", "w2"},
}
BLOCKS = {
    Role.ATTENTION: re.compile(r"\.(self_attn(\.\d+)?|attn|attention|linear_attn|mixer)$"),
    Role.DENSE: re.compile(r"\.(mlp|mlps\.\d+|feed_forward|ffn|mixer)$"),
}
"""The names of the modules that hold each role's `PROJECTIONS`."""
SEPARATE_GATES = {"in_proj_a", "in_proj_b", "in_proj_ba", "gate_proj", "linear_gate"}
"""The other matrices of attention blocks that engines are known to keep apart from the projections."""
HEAD = re.compile(r"(^|\.)(lm_head|unembed)$|^(head|output)$")
ROUTER = re.compile(r"\.(gate|gate\.wg|router(\.\w+)?|shared_expert_gate)$")
EMBEDDING = re.compile(r"(^|[._])(embed|embeddings?|wte)(_\w+)?$")


def role_of(module: str) -> Role:
    """Return the role that a module's name gives it, if it is one of the language model's."""
    block, _, leaf = module.rpartition(".")
    if HEAD.search(module):
        return Role.HEAD
    if ROUTER.search(module):
        return Role.ROUTER
    if (shared := shared_expert_module(module)) and shared.name == module:
        return Role.SHARED
    return next((role for role in BLOCKS if BLOCKS[role].search(block) and leaf in PROJECTIONS[role]), Role.OTHER)


def split_size(module: str, shape: tuple[int, ...]) -> int | None:
    """Return the size of a module's matrix that tensor-parallel ranks divide evenly, if it is known to have one."""
    leaf = module.rpartition(".")[2]
    if leaf in REPLICATED or role_of(module) not in DENSE_ROLES:
        return None
    return shape[1] if leaf in OUTPUTS else shape[0]


def is_known_attention(leaves: Collection[str]) -> bool:
    """Return whether an attention block holds only matrices of which it is known what engines join them with.

    They join some models' small gates to q, k and v, as in Kimi's delta attention, and then all must have one scheme.
    """
    return set(leaves) <= PROJECTIONS[Role.ATTENTION] | SEPARATE_GATES
