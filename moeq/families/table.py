"""The table of model families that moeq knows by name. docs/families.md says how to add a row."""

from dataclasses import replace
from typing import Any

from moeq.families import activation_rules, routing_rules
from moeq.families.family import Family, SharedExpertRules
from moeq.formats.naming import GATE_UP, WeightName

PER_EXPERT = ("per-expert",)
W123 = ("per-expert-w123",)
FUSED = ("fused", "per-expert")
CORRECTION_BIAS = "gate.e_score_correction_bias"
IF_SHARED = {"shared": "n_shared_experts"}


def _mlp(module: str, **stems: str) -> SharedExpertRules:
    """Return shared experts that are one MLP under `module`. `stems` name its projections, if they are not as usual."""
    stems = stems or {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    return SharedExpertRules(tuple(WeightName(f"{module}.{stem}", (projection,)) for projection, stem in stems.items()))


def _like(family: Family, name: str, *model_types: str, **changes: Any) -> Family:
    """Return a new family that is `family` but for its name, its model types and `changes`."""
    return replace(family, name=name, model_types=model_types, **changes)


SHARED = _mlp("shared_experts")
SHARED_W123 = _mlp("shared_experts", gate="w1", up="w3", down="w2")

MIXTRAL = Family("Mixtral", ("mixtral",), namings=W123, routing=routing_rules.softmax)
QWEN3 = Family("Qwen3-MoE", ("qwen3_moe",), namings=PER_EXPERT, routing=routing_rules.optional_softmax)
QWEN2 = _like(
    QWEN3,
    "Qwen2-MoE",
    "qwen2_moe",
    shared=replace(_mlp("shared_expert"), gate="shared_expert_gate.weight"),
    optional={"shared": "shared_expert_intermediate_size"},
)
QWEN3_NEXT = _like(QWEN2, "Qwen3-Next", "qwen3_next")
DEEPSEEK_V3 = Family(
    "DeepSeek-V3",
    ("deepseek_v3", "deepseek_v32"),
    namings=PER_EXPERT,
    routing=routing_rules.grouped,
    router_parts={"correction_bias": CORRECTION_BIAS},
    shared=SHARED,
    optional=IF_SHARED,
)
DEEPSEEK_V2 = _like(
    DEEPSEEK_V3,
    "DeepSeek-V2",
    "deepseek_v2",
    routing=routing_rules.deepseek_v2,
    optional=IF_SHARED | {CORRECTION_BIAS: "use_expert_bias"},
)
DEEPSEEK_V4 = Family(
    "DeepSeek-V4",
    ("deepseek_v4",),
    namings=W123,
    routing=routing_rules.deepseek_v4,
    activation=activation_rules.clamped,
    router_parts={"correction_bias": "gate.bias", "table": "gate.tid2eid"},
    shared=replace(SHARED_W123, fuse=False),
)
GLM5_FLASH = _like(DEEPSEEK_V3, "GLM-5.3-Flash", "glm5_next", activation=activation_rules.clamped)
MINIMAX_M2 = Family(
    "MiniMax-M2",
    ("minimax_m2",),
    namings=W123,
    routing=routing_rules.sigmoid,
    router_parts={"correction_bias": "e_score_correction_bias"},
)
GRANITE = Family(
    "GraniteMoE", ("granitemoe",), namings=("granite",), routing=routing_rules.softmax, router="router.layer.weight"
)
GRANITE_SHARED = _like(
    GRANITE,
    "Granite shared and hybrid",
    "granitemoeshared",
    "granitemoehybrid",
    shared=SharedExpertRules(
        (WeightName("../shared_mlp.input_linear", GATE_UP), WeightName("../shared_mlp.output_linear", ("down",)))
    ),
    optional={"shared": "shared_intermediate_size"},
)
HUNYUAN3 = Family(
    "Hunyuan 3",
    ("hy_v3",),
    namings=PER_EXPERT,
    routing=routing_rules.sigmoid,
    router="router.gate.weight",
    router_parts={"correction_bias": "expert_bias"},
    shared=_mlp("shared_mlp"),
    optional=IF_SHARED,
)

FAMILIES = (
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_NEXT,
    _like(QWEN2, "Qwen3.5-MoE", "qwen3_5_moe", namings=FUSED, routing=routing_rules.softmax),
    _like(QWEN3_NEXT, "Qwen4", "qwen4_exp", "qwen4_moe", namings=FUSED),
    _like(QWEN3, "Qwen3-VL-MoE", "qwen3_vl_moe", namings=("fused-transposed", "fused"), routing=routing_rules.softmax),
    _like(QWEN3, "Qwen3-Omni-MoE", "qwen3_omni_moe"),
    DEEPSEEK_V2,
    _like(DEEPSEEK_V2, "DeepSeek-OCR", "deepseek_ocr2", "unlimited_ocr"),
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    _like(DEEPSEEK_V4, "DeepSeek-V4.1", "deepseek_v41"),
    _like(DEEPSEEK_V3, "Kimi-K2", "kimi_k2", "kimi_k25", transformers_types={"kimi_k2": "deepseek_v3"}),
    _like(
        DEEPSEEK_V3,
        "Kimi-Linear and K3",
        "kimi_linear",
        "kimi_k3",
        namings=W123,
        before=("routed_expert_down_proj",),
        after=("routed_expert_norm", "routed_expert_up_proj"),
        optional={
            **IF_SHARED,
            "routed_expert_down_proj": "routed_expert_hidden_size",
            "routed_expert_up_proj": "routed_expert_hidden_size",
            "routed_expert_norm": "latent_moe_use_norm",
        },
    ),
    _like(DEEPSEEK_V3, "GLM-4.5 to 5", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"),
    GLM5_FLASH,
    _like(MIXTRAL, "MiniMax-01", "minimax"),
    MINIMAX_M2,
    _like(
        MINIMAX_M2,
        "MiniMax-M3",
        "minimax_m3_vl",
        text_only_naming="fused",
        shared=SHARED,
        activation=activation_rules.clamped_with_offset,
    ),
    Family(
        "gpt-oss",
        ("gpt_oss",),
        namings=("gpt-oss",),
        routing=routing_rules.softmax,
        activation=activation_rules.clamped_with_offset,
        router="router.weight",
        router_parts={"bias": "router.bias"},
    ),
    Family(
        "Llama-4",
        ("llama4",),
        namings=("fused-transposed",),
        routing=routing_rules.llama4,
        router="router.weight",
        shared=_mlp("shared_expert"),
    ),
    GRANITE,
    GRANITE_SHARED,
    _like(GRANITE_SHARED, "Granite SWA", "granitemoe_swa", namings=("fused",), router="router.weight"),
    _like(QWEN3, "OLMoE", "olmoe", "flex_olmo"),
    _like(MIXTRAL, "Phi-MoE", "phimoe", routing=routing_rules.phi),
    _like(
        DEEPSEEK_V3,
        "ERNIE-4.5",
        "ernie4_5_moe",
        routing=routing_rules.softmax,
        router_parts={"correction_bias": "moe_statics.e_score_correction_bias"},
    ),
    Family(
        "Hunyuan-A13B",
        ("hunyuan_v1_moe",),
        namings=PER_EXPERT,
        routing=routing_rules.softmax,
        router="gate.wg.weight",
        shared=_mlp("shared_mlp"),
    ),
    HUNYUAN3,
    _like(
        GLM5_FLASH,
        "Hunyuan 4",
        "hy_v4",
        "hy_v4_vl",
        namings=FUSED,
        shared=replace(SHARED, activation=activation_rules.hidden_act),
    ),
    Family("Jamba", ("jamba",), namings=PER_EXPERT, routing=routing_rules.raw_softmax, router="router.weight"),
    Family("DBRX", ("dbrx",), namings=("dbrx",), routing=routing_rules.dbrx, router="router.layer.weight"),
    _like(
        DEEPSEEK_V3,
        "Nemotron-H",
        "nemotron_h",
        namings=("per-expert-gateless",),
        shared=_mlp("shared_experts", up="up_proj", down="down_proj"),
        before=("fc1_latent_proj",),
        after=("fc2_latent_proj",),
        optional={"fc1_latent_proj": "moe_latent_size", "fc2_latent_proj": "moe_latent_size"},
    ),
    Family(
        "Gemma-4",
        ("gemma4",),
        namings=("fused",),
        routing=routing_rules.gemma,
        router="router.proj.weight",
        router_parts={"input_scale": "router.scale", "weight_scale": "router.per_expert_scale"},
        before=("pre_feedforward_layernorm_2",),
        after=("post_feedforward_layernorm_2",),
    ),
    Family(
        "Step",
        ("step3p5", "step3p7"),
        namings=("stacked",),
        routing=routing_rules.sigmoid,
        activation=activation_rules.clamped_after,
        router_parts={"correction_bias": "router_bias"},
        shared=replace(_mlp("../share_expert"), activation=activation_rules.shared_clamped_after),
    ),
    Family(
        "Mistral Large 4", ("mistral_large4",), namings=W123, routing=routing_rules.grouped_softmax, shared=SHARED_W123
    ),
    Family(
        "LongCat-Flash",
        ("longcat_flash",),
        namings=PER_EXPERT,
        routing=routing_rules.longcat,
        router="router.classifier.weight",
        router_parts={"correction_bias": "router.e_score_correction_bias"},
        extra_router_rows="zero_expert_num",
    ),
    Family(
        "LFM2-MoE",
        ("lfm2_moe",),
        namings=W123,
        routing=routing_rules.optional_sigmoid,
        router_parts={"correction_bias": "expert_bias"},
        optional={"expert_bias": "use_expert_bias"},
    ),
    Family(
        "Inkling",
        ("inkling_mm_model", "inkling"),
        namings=("fused-interleaved",),
        text_only_naming="fused",
        routing=routing_rules.inkling,
        router_parts={"correction_bias": "gate.bias", "weight_scale": "gate.global_scale"},
        extra_router_rows="n_shared_experts",
        shared=SharedExpertRules(
            (
                WeightName("shared_experts.shared_w13_weight", GATE_UP, weight="", interleaved=True),
                WeightName("shared_experts.shared_w2_weight", ("down",), weight=""),
            )
        ),
    ),
    _like(HUNYUAN3, "AFMoE", "afmoe", shared=SHARED),
    _like(
        DEEPSEEK_V3,
        "Ling",
        "bailing_hybrid",
        activation=activation_rules.clamped_after,
        router_parts={"correction_bias": "gate.expert_bias"},
        shared=replace(SHARED, activation=activation_rules.shared_clamped_after),
    ),
    _like(
        QWEN3,
        "Cohere2-MoE",
        "cohere2_moe",
        routing=routing_rules.cohere,
        shared=replace(SHARED, weight=routing_rules.cohere_shared_weight),
        optional=IF_SHARED,
    ),
    _like(DEEPSEEK_V3, "dots.llm1", "dots1"),
    _like(DEEPSEEK_V3, "EXAONE-MoE", "exaone_moe", router_parts={"correction_bias": "e_score_correction_bias"}),
    _like(DEEPSEEK_V3, "MiMo-V2-Flash", "mimo_v2_flash", shared=None),
    _like(DEEPSEEK_V3, "Solar Open", "solar_open"),
    Family(
        "Inkling 2",
        ("inkling2", "inkling2_loop"),
        namings=("fused-interleaved",),
        routing=routing_rules.scaled,
        activation=activation_rules.softcapped,
        router_parts={"correction_bias": "gate.bias"},
    ),
    _like(DEEPSEEK_V3, "A.X-K2", "axk2"),
    _like(DEEPSEEK_V3, "Beam", "beam", shared=None),
    _like(DEEPSEEK_V3, "dots3.note", "dots3_note"),
    _like(DEEPSEEK_V3, "MiniCPM5-MoE", "minicpm5_moe"),
    _like(DEEPSEEK_V3, "Sarvam MLA", "sarvam_mla"),
    _like(
        DEEPSEEK_V3,
        "Sarvam and Param2",
        "sarvam_moe",
        "param2moe",
        router_parts={"correction_bias": "gate.expert_bias"},
    ),
    _like(QWEN3, "Mellum", "mellum"),
    _like(QWEN3, "Flint", "flint", routing=routing_rules.optional_sigmoid, shared=_mlp("shared_expert")),
    _like(QWEN3, "Lara Mini", "lara_mini", namings=("fused",), shared=_mlp("shared_expert")),
    _like(DEEPSEEK_V3, "Mistral 4", "mistral4", namings=("fused",), router_parts={}),
    Family(
        "Aria",
        ("aria",),
        namings=("aria",),
        routing=routing_rules.softmax,
        activation=activation_rules.silu,
        router="router.weight",
        shared=replace(SHARED, activation=activation_rules.hidden_act),
    ),
    Family(
        "Ergo",
        ("ergo",),
        namings=("stacked-gateless-transposed",),
        routing=None,
        activation=activation_rules.squared_relu,
        output_norm=True,
    ),
    Family("ZAYA", ("zaya",), namings=("fused",), routing=None),
    Family(
        "Muse Spark", ("muse_spark",), namings=("fused",), routing=None, before=("pre_expert_proj",), output_norm=True
    ),
)
BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
