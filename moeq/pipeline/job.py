"""A job: a source and a recipe, with every choice made that the recipe leaves to a target or an engine."""

from dataclasses import dataclass
from functools import cached_property

from moeq.checkpoint.fingerprint import source_fingerprint
from moeq.checkpoint.index import INDEX
from moeq.checkpoint.layers import Linear
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD, SMOOTHING
from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.kv_cache import KVCache
from moeq.formats.checkpoints.output_manifest import WriteOptions
from moeq.formats.checkpoints.registry import QUANT_CONFIG_FILES
from moeq.formats.schemes import Scheme
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.pipeline.cache_scales import output_kv_cache
from moeq.pipeline.layer_schemes import choose_for_converting, choose_for_quantizing, engine_fuses_shared_expert
from moeq.pipeline.linear_schemes import LinearGroup, plan_linears, shared_as_routed
from moeq.pipeline.module_rules import ask_modules
from moeq.pipeline.recipe import FP8_KV_CACHE, Recipe

NEVER_COPIED = (CONFIG, INDEX, RECORD, RECIPE, ACCURACY, *QUANT_CONFIG_FILES)
"""The files that describe a checkpoint's weights, so that the source's would be wrong for the output."""


@dataclass(frozen=True)
class Job:
    """What a run is to write: the format, and the scheme of every layer and module."""

    source: Checkpoint
    recipe: Recipe
    """The settings as the user gave them."""
    lossless: bool
    """Whether this is a conversion, which never rounds."""
    format: CheckpointFormat
    options: WriteOptions
    engine: str | None
    schemes: dict[str, Scheme]
    """The scheme of each layer's routed experts, by the layer's name."""
    linear_groups: list[LinearGroup]
    """The modules outside the routed experts that are not copied."""
    shared_as_routed: bool
    """Whether shared experts have their layers' schemes, as the recipe or the engine asked."""
    skipped_modules: dict[str, list[str]]
    """The modules that the recipe reaches and that cannot take its scheme, by the reason."""

    @property
    def linears(self) -> dict[str, Linear]:
        """The modules of all `linear_groups`, by name."""
        return {module: linear for group in self.linear_groups for module, linear in group.linears.items()}

    @cached_property
    def kv_cache(self) -> KVCache | None:
        """The output's quantized KV cache, under its format's keys and names."""
        cache = output_kv_cache(self.source, self.recipe)
        return self.format.store_kv_cache(cache) if cache else None

    @property
    def kernel_target(self) -> str | None:
        """The name of the target whose kernels the bytes are laid out for, if the output is kernel-ready."""
        return self.format.target.name if self.format.target else None

    @property
    def copied_files(self) -> list[str]:
        """The source's side files that go into the output as they are."""
        left_out = NEVER_COPIED if self.lossless else (*NEVER_COPIED, SMOOTHING)  # a conversion keeps the origin
        return [name for name in self.source.side_files.sizes if name not in left_out]

    @property
    def calibrated_schemes(self) -> dict[str, Scheme]:
        """The schemes of the layers that need activations, for static scales, smoothing or a method but RTN."""
        if self.lossless:
            return {}
        recipe = self.recipe
        return {
            name: scheme
            for name, scheme in self.schemes.items()
            if scheme.static
            or (scheme.quantized and recipe.uses_hessians)
            or (recipe.smooth and (scheme.quantized or scheme.name == recipe.scheme))
        }

    @property
    def calibrated_groups(self) -> dict[ModuleGroup, Scheme]:
        """The schemes of the groups of linear modules that need activations, as `calibrated_schemes` do."""
        return {
            planned.group: planned.scheme
            for planned in self.linear_groups
            if not planned.carried and planned.group.sees_text and (planned.scheme.static or self.recipe.uses_hessians)
        }

    @property
    def calibrates_cache(self) -> bool:
        """Whether the KV cache's scales are measured on a text, and not taken from the source."""
        return self.recipe.kv_cache == FP8_KV_CACHE

    @property
    def reads_text(self) -> bool:
        """Whether the model is run on a text, to calibrate or to allocate bits."""
        return bool(self.calibrated_schemes or self.calibrated_groups or self.calibrates_cache or self.recipe.bits)

    @property
    def calibration_set(self) -> CalibrationSet:
        """The texts to calibrate on, which give the windows of tokens: the recipe's, or the built-in one."""
        return self.recipe.calibration_set()

    @cached_property
    def calibration_sha256(self) -> str | None:
        """The digests of the calibration texts, if the job reads any."""
        return self.calibration_set.sha256() if self.reads_text else None

    @cached_property
    def source_fingerprint(self) -> str | None:
        """The fingerprint of the source, if no revision pins it."""
        return None if self.source.location.revision else source_fingerprint(self.source)


def make_job(source: Checkpoint, recipe: Recipe, lossless: bool = False) -> Job:
    """Choose the format and all schemes from the source's headers, or refuse a recipe that cannot be met."""
    modules = ask_modules(source, recipe)
    choice = (choose_for_converting if lossless else choose_for_quantizing)(source, recipe, modules)
    schemes = {layer.name: scheme for layer, scheme in zip(source.layers, choice.schemes, strict=True)}
    asked = {group: choice.dense.get(scheme, scheme) for group, scheme in modules.schemes.items()}
    shared = {}
    if not lossless and (recipe.shared_experts or engine_fuses_shared_expert(source, choice, modules)):
        groups = [group for group in modules.groups if group not in modules.by_rule]
        shared = shared_as_routed(source, groups, choice, "--shared-experts" if recipe.shared_experts else "--engine")
    for group, scheme in (asked | shared).items():
        if scheme.static and not group.sees_text:
            raise MoeqError(f"{group} cannot be {scheme}: calibration's text never reaches it. Use a dynamic scheme.")
    return Job(
        source,
        recipe,
        lossless,
        choice.format,
        choice.options,
        choice.engine,
        schemes,
        linear_groups=list(plan_linears(source, modules.groups, asked | shared, choice, lossless)),
        shared_as_routed=bool(shared),
        skipped_modules=modules.skipped,
    )
