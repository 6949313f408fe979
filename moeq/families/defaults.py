"""The value that each model type takes for a key that its config.json leaves out.

These are the defaults of transformers' config classes, wherever they differ from the fallback in its rule. A
type that transformers lacks takes those of the type whose rules it shares.
"""

from moeq.json_types import Json


def _top_k(count: int, **others: object) -> Json:
    """Return the defaults of a model type that routes each token to `count` experts."""
    return {"num_experts_per_tok": count, **others}


DEEPSEEK_V2 = {"scoring_func": "softmax", "norm_topk_prob": False}
DEEPSEEK_V3 = _top_k(8, routed_scaling_factor=2.5, n_group=8, topk_group=4)
DEEPSEEK_V4 = _top_k(6, routed_scaling_factor=1.5, num_hash_layers=3, swiglu_limit=10.0)
HUNYUAN4 = _top_k(8, routed_scaling_factor=2.827, swiglu_limit=10.0)
KIMI_LINEAR = _top_k(8, routed_scaling_factor=2.446, rms_norm_eps=1e-5)
INKLING = _top_k(6, routed_scaling_factor=8.0, n_shared_experts=2)
INKLING2 = _top_k(8, routed_scaling_factor=8.0, mlp_gate_softcap=4.0, mlp_up_softcap=25.0)

DEFAULTS: dict[str, Json] = {
    "afmoe": _top_k(6),
    "aria": _top_k(2),
    "axk2": _top_k(8, routed_scaling_factor=2.5),
    "bailing_hybrid": DEEPSEEK_V3,
    "beam": DEEPSEEK_V3,
    "cohere2_moe": _top_k(2),
    "dbrx": _top_k(1, moe_normalize_expert_weights=1.0),
    "deepseek_ocr2": DEEPSEEK_V2,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3,
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": DEEPSEEK_V4 | {"num_hash_layers": 0},
    "dots1": {"norm_topk_prob": False},
    "dots3_note": _top_k(8),
    "ergo": {},
    "ernie4_5_moe": _top_k(6),
    "exaone_moe": _top_k(8, routed_scaling_factor=2.5),
    "flex_olmo": _top_k(5),
    "flint": _top_k(6),
    "gemma4": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe": _top_k(8),
    "glm4_moe_lite": _top_k(4, routed_scaling_factor=1.8),
    "glm4v_moe": _top_k(8),
    "glm5_next": _top_k(8, routed_scaling_factor=2.5, swiglu_limit=10.0),
    "glm_moe_dsa": _top_k(8, routed_scaling_factor=2.5),
    "gpt_oss": _top_k(4),
    "granitemoe": _top_k(2),
    "granitemoe_swa": _top_k(2),
    "granitemoehybrid": _top_k(2),
    "granitemoeshared": _top_k(2),
    "hunyuan_v1_moe": _top_k(1),
    "hy_v3": _top_k(8, routed_scaling_factor=2.826),
    "hy_v4": HUNYUAN4,
    "hy_v4_vl": HUNYUAN4,
    "inkling": INKLING,
    "inkling2": INKLING2,
    "inkling2_loop": INKLING2,
    "inkling_mm_model": INKLING,
    "jamba": _top_k(2),
    "kimi_k2": DEEPSEEK_V3,
    "kimi_k25": DEEPSEEK_V3,
    "kimi_k3": KIMI_LINEAR,
    "kimi_linear": KIMI_LINEAR,
    "lara_mini": _top_k(4, norm_topk_prob=True),
    "lfm2_moe": _top_k(4),
    "llama4": _top_k(1),
    "longcat_flash": _top_k(12, routed_scaling_factor=6.0, zero_expert_num=256),
    "mellum": _top_k(8, norm_topk_prob=True),
    "mimo_v2_flash": _top_k(8),
    "minicpm5_moe": _top_k(16, routed_scaling_factor=3.66),
    "minimax": _top_k(2),
    "minimax_m2": _top_k(8),
    "minimax_m3_vl": _top_k(4, routed_scaling_factor=2.0),
    "mistral4": _top_k(4, scoring_func="softmax"),
    "mistral_large4": _top_k(4),
    "mixtral": _top_k(2),
    "muse_spark": {},
    "nemotron_h": _top_k(2, hidden_act="relu2"),
    "olmoe": _top_k(8),
    "param2moe": _top_k(6, routed_scaling_factor=2.5),
    "phimoe": {},
    "qwen2_moe": _top_k(4),
    "qwen3_5_moe": _top_k(8),
    "qwen3_moe": _top_k(8),
    "qwen3_next": _top_k(10, norm_topk_prob=True),
    "qwen3_omni_moe": _top_k(8, norm_topk_prob=True),
    "qwen3_vl_moe": _top_k(4),
    "qwen4_exp": _top_k(10, norm_topk_prob=True),
    "qwen4_moe": _top_k(10, norm_topk_prob=True),
    "sarvam_mla": _top_k(8, routed_scaling_factor=2.5),
    "sarvam_moe": _top_k(6, routed_scaling_factor=2.5),
    "solar_open": _top_k(8),
    "step3p5": _top_k(8),
    "step3p7": _top_k(8),
    "unlimited_ocr": DEEPSEEK_V2 | _top_k(6),
    "zaya": {},
}
