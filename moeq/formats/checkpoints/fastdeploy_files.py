"""How ERNIE 4.5 lies in FastDeploy's files: under Paddle's names, with inputs first, and in a folder for each rank."""

import re
from collections.abc import Mapping

from moeq.errors import MoeqError
from moeq.formats.checkpoints.placement import Placement, rank_folder
from moeq.formats.dtypes import WEIGHT_ELEMENTS, TensorType
from moeq.formats.fields import check_stored

OUTPUTS, INPUTS = 0, 1
LAYERS = "model.layers."
IN_A_LAYER = r"model\.layers\.\d+\."
MLP = rf"{IN_A_LAYER}mlp\.(shared_experts\.)?"
DENSE: dict[str, tuple[bool, int | None]] = {
    r"model\.embed_tokens\.weight": (False, OUTPUTS),
    r"lm_head\.weight": (True, OUTPUTS),
    r"model\.norm\.weight": (False, None),
    rf"{IN_A_LAYER}(input|post_attention)_layernorm\.weight": (False, None),
    rf"{IN_A_LAYER}self_attn\.[qkv]_proj\.weight": (True, OUTPUTS),
    rf"{IN_A_LAYER}self_attn\.o_proj\.weight": (True, INPUTS),
    rf"{MLP}(gate|up)_proj\.weight": (True, OUTPUTS),
    rf"{MLP}down_proj\.weight": (True, INPUTS),
    rf"{IN_A_LAYER}mlp\.gate\.weight": (True, None),
    rf"{IN_A_LAYER}mlp\.moe_statics\.e_score_correction_bias": (False, None),
}
"""Each tensor that FastDeploy loads beside the experts: whether it is transposed, and the axis that ranks cut."""
EXPERT = re.compile(rf"(?P<expert>{IN_A_LAYER}mlp\.experts\.\d+\.)(rank(?P<rank>\d+)\.)?(?P<rest>.+)")
"""The pattern of an expert's tensor. Its codec has cut it already, and put the rank in its name."""


def place(tensors: Mapping[str, TensorType], tp: int) -> dict[str, Placement]:
    """Return where each of a model's tensors goes, or refuse a tensor that FastDeploy would pass over or cannot cut."""
    placements = {}
    for name, tensor in tensors.items():
        names, transposed, cut = _rule(name, tp)
        if (transposed or cut is not None) and (len(tensor.shape) != 2 or tensor.dtype not in WEIGHT_ELEMENTS):
            raise MoeqError(f"Tensor {name} is {tensor}, where FastDeploy reads a matrix of floats.")
        if cut is not None and tensor.shape[cut] % tp:
            raise MoeqError(f"Tensor {name} ({tensor}) cannot be cut into {tp} equal shares. Use another --tp.")
        placements[name] = Placement(tensor, names, transposed, cut)
    return placements


def find_placements(stored: Mapping[str, TensorType], tp: int) -> dict[str, Placement]:
    """Return the placements from which `place` made these stored tensors, by the names of the model's tensors."""
    placements: dict[str, Placement] = {}
    for path, tensor in stored.items():
        folder, _, name = path.rpartition("/")
        name = re.sub(r"^ernie\.", "model.", name)
        if folder and (expert := EXPERT.fullmatch(name)):
            name = f"{expert['expert']}{folder}.{expert['rest']}"
        placements.setdefault(name, Placement.of_stored(tensor, *_rule(name, tp)))
    expected = {path: tensor for placement in placements.values() for path, tensor in placement.stored.items()}
    if unexpected := stored.keys() - expected.keys():
        raise MoeqError(
            f"Tensor {min(unexpected)} is not where FastDeploy looks for it at the tensor-parallel size {tp} that "
            "config.json gives. Fetch the checkpoint again."
        )
    check_stored(expected, stored)
    return placements


def _rule(name: str, tp: int) -> tuple[tuple[str, ...], bool, int | None]:
    """Return the stored names of a model's tensor, whether it is transposed, and the axis that ranks cut."""
    folders = [rank_folder(rank) for rank in range(tp)] if tp > 1 else [""]
    if expert := EXPERT.fullmatch(name):
        folder = rank_folder(int(expert["rank"])) if expert["rank"] else folders[0]
        return (folder + _paddle_name(expert["expert"] + expert["rest"]),), False, None
    for pattern, (transposed, cut) in DENSE.items():
        if re.fullmatch(pattern, name):
            return tuple(folder + _paddle_name(name) for folder in folders), transposed, cut if tp > 1 else None
    if name.startswith((LAYERS, "lm_head.")) or ".experts." in name:
        raise MoeqError(
            f"Tensor {name} has no place in FastDeploy's format as moeq knows it, which has ERNIE 4.5's modules apart "
            "and with no biases. Start from the model as transformers saves it, or use another engine."
        )
    return (folders[0] + name,), False, None  # such as a prediction layer, which FastDeploy does not look for here


def _paddle_name(name: str) -> str:
    return re.sub(r"^model\.", "ernie.", name)
