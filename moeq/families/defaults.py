"""The value that each model type takes for a key that its config.json leaves out.

These are the defaults of transformers' config classes, wherever they differ from the fallback in `conventions.py`. A
type that transformers lacks takes those of the type whose rules it shares.
"""

from moeq.json_types import Json


def _top(count: int, **others: object) -> Json:
    return {"num_experts_per_tok": count, **others}


DEEPSEEK_V3 = _top(8, routed_scaling_factor=2.5, n_group=8, topk_group=4)
DEEPSEEK_V4 = _top(6, routed_scaling_factor=1.5, num_hash_layers=3, swiglu_limit=10.0)
KIMI_LINEAR = _top(8, routed_scaling_factor=2.446, rms_norm_eps=1e-5)
INKLING = _top(6, routed_scaling_factor=8.0, n_shared_experts=2)

DEFAULTS: dict[str, Json] = {
    "afmoe": _top(6),
    "bailing_hybrid": DEEPSEEK_V3,
    "cohere2_moe": _top(2),
    "dbrx": _top(1, moe_normalize_expert_weights=1.0),
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False},
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3,
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": DEEPSEEK_V4 | {"num_hash_layers": 0},
    "dots1": {"norm_topk_prob": False},
    "ernie4_5_moe": _top(6),
    "exaone_moe": _top(8, routed_scaling_factor=2.5),
    "flex_olmo": _top(5),
    "gemma4": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe": _top(8),
    "glm4_moe_lite": _top(4, routed_scaling_factor=1.8),
    "glm4v_moe": _top(8),
    "glm5_next": _top(8, routed_scaling_factor=2.5, swiglu_limit=10.0),
    "glm_moe_dsa": _top(8, routed_scaling_factor=2.5),
    "gpt_oss": _top(4),
    "granitemoe": _top(2),
    "granitemoehybrid": _top(2),
    "granitemoeshared": _top(2),
    "hunyuan_v1_moe": _top(1),
    "hy_v3": _top(8, routed_scaling_factor=2.826),
    "hy_v4": _top(8, routed_scaling_factor=2.827, swiglu_limit=10.0),
    "inkling": INKLING,
    "inkling_mm_model": INKLING,
    "jamba": _top(2),
    "kimi_k2": DEEPSEEK_V3,
    "kimi_k25": DEEPSEEK_V3,
    "kimi_k3": KIMI_LINEAR,
    "kimi_linear": KIMI_LINEAR,
    "lfm2_moe": _top(4),
    "llama4": _top(1),
    "longcat_flash": _top(12, routed_scaling_factor=6.0, zero_expert_num=256),
    "mimo_v2_flash": _top(8),
    "minimax_m2": _top(8),
    "minimax_m3_vl": _top(4, routed_scaling_factor=2.0),
    "mistral_large4": _top(4),
    "mixtral": _top(2),
    "nemotron_h": _top(2, hidden_act="relu2"),
    "olmoe": _top(8),
    "phimoe": {},
    "qwen2_moe": _top(4),
    "qwen3_5_moe": _top(8),
    "qwen3_moe": _top(8),
    "qwen3_next": _top(10, norm_topk_prob=True),
    "qwen3_omni_moe": _top(8, norm_topk_prob=True),
    "qwen3_vl_moe": _top(4),
    "qwen4_exp": _top(10, norm_topk_prob=True),
    "qwen4_moe": _top(10, norm_topk_prob=True),
    "solar_open": _top(8),
    "step3p5": _top(8),
    "step3p7": _top(8),
}
