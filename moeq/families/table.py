"""Every family that moeq knows by name. docs/families.md says how to add a row."""

from dataclasses import replace
from typing import Any

from moeq.families import conventions as rule
from moeq.families.config import Settings, language_config
from moeq.families.defaults import DEFAULTS
from moeq.families.family import Family, Shared
from moeq.formats.naming import GATE_UP, WeightName
from moeq.json_types import Json

PER_EXPERT, W123 = ("per-expert",), ("per-expert-w123",)
FUSED = ("fused", "per-expert")
GATE = "gate.weight"
CORRECTION = "gate.e_score_correction_bias"
IF_SHARED = {"shared": "n_shared_experts"}


def _mlp(module: str, **stems: str) -> Shared:
    stems = stems or {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    return Shared(tuple(WeightName(f"{module}.{stem}", (projection,)) for projection, stem in stems.items()))


def _corrected(name: str) -> dict[str, str]:
    return {"correction_bias": name}


def _like(family: Family, name: str, *model_types: str, **changes: Any) -> Family:
    return replace(family, name=name, model_types=model_types, **changes)


SHARED = _mlp("shared_experts")
SHARED_W123 = _mlp("shared_experts", gate="w1", up="w3", down="w2")

MIXTRAL = Family("Mixtral", ("mixtral",), W123, GATE, rule.softmax)
QWEN3 = Family("Qwen3-MoE", ("qwen3_moe",), PER_EXPERT, GATE, rule.optional_softmax)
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
    PER_EXPERT,
    GATE,
    rule.grouped,
    _corrected(CORRECTION),
    SHARED,
    optional=IF_SHARED,
)
DEEPSEEK_V4 = Family(
    "DeepSeek-V4",
    ("deepseek_v4",),
    W123,
    GATE,
    rule.deepseek_v4,
    _corrected("gate.bias") | {"table": "gate.tid2eid"},
    SHARED_W123,
    rule.clamped,
)
GLM5_FLASH = _like(DEEPSEEK_V3, "GLM-5.3-Flash", "glm5_next", activation=rule.clamped)
MINIMAX_M2 = Family("MiniMax-M2", ("minimax_m2",), W123, GATE, rule.sigmoid, _corrected("e_score_correction_bias"))
GRANITE = Family("GraniteMoE", ("granitemoe",), ("granite",), "router.layer.weight", rule.softmax)
HUNYUAN3 = Family(
    "Hunyuan 3",
    ("hy_v3",),
    PER_EXPERT,
    "router.gate.weight",
    rule.sigmoid,
    _corrected("expert_bias"),
    _mlp("shared_mlp"),
    optional=IF_SHARED,
)

FAMILIES = (
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_NEXT,
    _like(QWEN2, "Qwen3.5-MoE", "qwen3_5_moe", namings=FUSED, routing=rule.softmax),
    _like(QWEN3_NEXT, "Qwen4", "qwen4_exp", "qwen4_moe", namings=FUSED),
    _like(QWEN3, "Qwen3-VL-MoE", "qwen3_vl_moe", namings=("fused-transposed", "fused"), routing=rule.softmax),
    _like(QWEN3, "Qwen3-Omni-MoE", "qwen3_omni_moe"),
    _like(
        DEEPSEEK_V3,
        "DeepSeek-V2",
        "deepseek_v2",
        routing=rule.deepseek_v2,
        optional=IF_SHARED | {CORRECTION: "use_expert_bias"},
    ),
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    _like(DEEPSEEK_V4, "DeepSeek-V4.1", "deepseek_v41"),
    _like(DEEPSEEK_V3, "Kimi-K2", "kimi_k2", "kimi_k25"),
    _like(
        DEEPSEEK_V3,
        "Kimi-Linear and K3",
        "kimi_linear",
        "kimi_k3",
        namings=W123,
        before=("routed_expert_down_proj",),
        after=("routed_expert_norm", "routed_expert_up_proj"),
        optional=IF_SHARED
        | dict.fromkeys(("routed_expert_down_proj", "routed_expert_up_proj"), "routed_expert_hidden_size")
        | {"routed_expert_norm": "latent_moe_use_norm"},
    ),
    _like(DEEPSEEK_V3, "GLM-4.5 to 5", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"),
    GLM5_FLASH,
    MINIMAX_M2,
    _like(MINIMAX_M2, "MiniMax-M3", "minimax_m3_vl", shared=SHARED, activation=rule.clamped_with_offset),
    Family(
        "gpt-oss",
        ("gpt_oss",),
        ("gpt-oss",),
        "router.weight",
        rule.softmax,
        {"bias": "router.bias"},
        activation=rule.clamped_with_offset,
    ),
    Family("Llama-4", ("llama4",), ("fused-transposed",), "router.weight", rule.llama4, {}, _mlp("shared_expert")),
    GRANITE,
    _like(
        GRANITE,
        "Granite shared and hybrid",
        "granitemoeshared",
        "granitemoehybrid",
        shared=Shared(
            (WeightName("../shared_mlp.input_linear", GATE_UP), WeightName("../shared_mlp.output_linear", ("down",)))
        ),
        optional={"shared": "shared_intermediate_size"},
    ),
    _like(QWEN3, "OLMoE", "olmoe", "flex_olmo"),
    _like(MIXTRAL, "Phi-MoE", "phimoe", routing=rule.phi),
    _like(
        DEEPSEEK_V3,
        "ERNIE-4.5",
        "ernie4_5_moe",
        routing=rule.softmax,
        router_parts=_corrected("moe_statics.e_score_correction_bias"),
    ),
    Family("Hunyuan-A13B", ("hunyuan_v1_moe",), PER_EXPERT, "gate.wg.weight", rule.softmax, {}, _mlp("shared_mlp")),
    HUNYUAN3,
    _like(GLM5_FLASH, "Hunyuan 4", "hy_v4", namings=FUSED, shared=replace(SHARED, activation=rule.named)),
    Family("Jamba", ("jamba",), PER_EXPERT, "router.weight", rule.raw_softmax),
    Family("DBRX", ("dbrx",), ("dbrx",), "router.layer.weight", rule.dbrx),
    _like(
        DEEPSEEK_V3,
        "Nemotron-H",
        "nemotron_h",
        namings=("per-expert-gateless",),
        shared=_mlp("shared_experts", up="up_proj", down="down_proj"),
        before=("fc1_latent_proj",),
        after=("fc2_latent_proj",),
        optional=dict.fromkeys(("fc1_latent_proj", "fc2_latent_proj"), "moe_latent_size"),
    ),
    Family(
        "Gemma-4",
        ("gemma4",),
        ("fused",),
        "router.proj.weight",
        rule.gemma,
        {"input_scale": "router.scale", "weight_scale": "router.per_expert_scale"},
        before=("pre_feedforward_layernorm_2",),
        after=("post_feedforward_layernorm_2",),
    ),
    Family(
        "Step",
        ("step3p5", "step3p7"),
        ("stacked",),
        GATE,
        rule.sigmoid,
        _corrected("router_bias"),
        replace(_mlp("../share_expert"), activation=rule.shared_clamped_after),
        rule.clamped_after,
    ),
    Family("Mistral Large 4", ("mistral_large4",), W123, GATE, rule.grouped_softmax, {}, SHARED_W123),
    Family(
        "LongCat-Flash",
        ("longcat_flash",),
        PER_EXPERT,
        "router.classifier.weight",
        rule.longcat,
        _corrected("router.e_score_correction_bias"),
    ),
    Family(
        "LFM2-MoE",
        ("lfm2_moe",),
        W123,
        GATE,
        rule.optional_sigmoid,
        _corrected("expert_bias"),
        optional={"expert_bias": "use_expert_bias"},
    ),
    Family(
        "Inkling",
        ("inkling_mm_model", "inkling"),
        ("fused-interleaved",),
        GATE,
        rule.inkling,
        _corrected("gate.bias") | {"weight_scale": "gate.global_scale"},
        Shared(
            (
                WeightName("shared_experts.shared_w13_weight", GATE_UP, "", interleaved=True),
                WeightName("shared_experts.shared_w2_weight", ("down",), ""),
            )
        ),
    ),
    _like(HUNYUAN3, "AFMoE", "afmoe", shared=SHARED),
    _like(
        DEEPSEEK_V3,
        "Ling",
        "bailing_hybrid",
        router_parts=_corrected("gate.expert_bias"),
        shared=replace(SHARED, activation=rule.shared_clamped_after),
        activation=rule.clamped_after,
    ),
    _like(
        QWEN3,
        "Cohere2-MoE",
        "cohere2_moe",
        routing=rule.cohere,
        shared=replace(SHARED, weight=rule.cohere_shared_weight),
        optional=IF_SHARED,
    ),
    _like(DEEPSEEK_V3, "dots.llm1", "dots1"),
    _like(DEEPSEEK_V3, "EXAONE-MoE", "exaone_moe", router_parts=_corrected("e_score_correction_bias")),
    _like(DEEPSEEK_V3, "MiMo-V2-Flash", "mimo_v2_flash", shared=None),
    _like(DEEPSEEK_V3, "Solar Open", "solar_open"),
)
BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}


def family_of(config: Json) -> Family | None:
    """The family of a config.json, or None for an unlisted model."""
    name = _listed_type(config)
    return None if name is None else BY_MODEL_TYPE[name]


def settings_of(config: Json, layer: int) -> Settings:
    """What a config.json says of one layer, with its model type's defaults for the keys that it leaves out."""
    name = _listed_type(config)
    return Settings(language_config(config), layer, {} if name is None else DEFAULTS[name])


def _listed_type(config: Json) -> str | None:
    """The config's model type, as the table spells it.

    A multimodal model's language model, saved alone or wrapped anew, has its type with `_text` added.
    """
    types = [str(part.get("model_type")).removesuffix("_text") for part in (config, language_config(config))]
    return next((name for name in types if name in BY_MODEL_TYPE), None)
