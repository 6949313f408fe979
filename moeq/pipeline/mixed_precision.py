"""The `--bits` step: from a recipe with a budget of bits to a recipe that names each layer's scheme."""

import logging
from contextlib import suppress
from dataclasses import replace

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.elements import ElementType
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.pipeline.layer_schemes import choose_for_quantizing
from moeq.pipeline.module_rules import ask_modules
from moeq.pipeline.plan import Plan
from moeq.pipeline.recipe import Recipe
from moeq.pipeline.served_schemes import served_schemes
from moeq.pipeline.work_folder import WorkFolder

log = logging.getLogger("moeq")


def mixed_recipe(draft: Plan, work: WorkFolder, device: str) -> Recipe:
    """Return the recipe of a draft plan with `layers` in place of `bits`.

    The allocation is saved in the work folder, so that a resumed run need not measure again.
    """
    if "layers" not in work.state:
        work.save_state(layers=_widened_layers(draft, device))
    layers = {int(index): {"scheme": name} for index, name in work.state["layers"].items()}
    return replace(draft.job.recipe, bits=None, layers=layers)


def candidate_schemes(source: Checkpoint, recipe: Recipe) -> list[Scheme]:
    """Return the schemes that `--bits` may choose from, narrowest first.

    They are the recipe's own, and for each greater width the most similar scheme that the output can hold beside it.
    """
    base, modules = recipe.scheme_of(), ask_modules(source, recipe)
    by_width = {base.weights.element.bits: choose_for_quantizing(source, recipe, modules).schemes[0]}

    def differences(scheme: Scheme) -> tuple[bool, ...]:
        other_activations = _activation_element(scheme) != _activation_element(base)
        return other_activations, scheme.weights.block != base.weights.block, scheme.weights.block[0] != 1

    for scheme in sorted(SCHEMES.values(), key=differences):
        width = scheme.weights.element.bits
        if width > base.weights.element.bits and width not in by_width:
            mixed = replace(recipe, layers={source.layers[0].index: {"scheme": scheme.name}})
            with suppress(MoeqError):
                by_width[width] = choose_for_quantizing(source, mixed, modules).schemes[0]
    if len(by_width) == 1:
        raise MoeqError(f"This output cannot mix {base.name} with any wider scheme, so --bits has nothing to choose.")
    return [by_width[width] for width in sorted(by_width)]


def _activation_element(scheme: Scheme) -> ElementType | None:
    return scheme.activations.element if scheme.activations else None


def _widened_layers(draft: Plan, device: str) -> dict[str, str]:
    """Measure the layers' sensitivity, and return the scheme's name for each that gets a wider one, by its index."""
    from moeq.calibration.bit_allocation import allocate_bits

    job, source, recipe = draft.job, draft.job.source, draft.job.recipe
    assert recipe.bits is not None
    log.info(f"Measuring each layer's sensitivity, to spend {recipe.bits:g} bits per weight.")
    candidates = served_schemes(job, draft.manifest, candidate_schemes(source, recipe))
    chosen = allocate_bits(source, candidates, recipe.bits, recipe.chosen_method, job.calibration_set, device)
    return {str(index): scheme.name for index, scheme in chosen.items() if scheme.name != recipe.scheme}
