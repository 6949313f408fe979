"""What a job's experts will be computed with, and which of its layers are therefore smoothed."""

from collections.abc import Collection
from dataclasses import replace

from moeq.engines import CheckpointTraits, as_made_for
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.schemes import Scheme
from moeq.pipeline.job import Job

SMOOTHED_BY_DEFAULT = ("mxfp4-a4", "w8a8")
"""The schemes in which smoothing was measured to lower KL. Where activations are not rounded, it raises it."""


def served_schemes(job: Job, manifest: OutputManifest, schemes: Collection[Scheme]) -> dict[Scheme, Scheme]:
    """Return each of `schemes` with the activations of the job's engine and target, where those are the narrower."""
    traits = CheckpointTraits.of(job.source.model_type, job.format.name, manifest)
    mixed = replace(traits, layers=[(scheme, job.source.layers[0].shape) for scheme in schemes])
    served = as_made_for(mixed, job.engine, job.kernel_target or job.recipe.target)
    computed = served.schemes if served else {}
    return {scheme: min(scheme, computed.get(scheme, scheme), key=_activation_bits) for scheme in schemes}


def smoothed_layers(job: Job, manifest: OutputManifest) -> dict[str, Scheme]:
    """Return the served scheme of each layer that is to be smoothed, by the layer's name.

    Unless the recipe asks, codes that could be kept as they are never are. A source's rotation mixes the channels.
    """
    recipe, calibrated = job.recipe, job.calibrated_schemes
    if not calibrated or not (recipe.uses_hessians if recipe.smooth is None else recipe.smooth):
        return {}
    served, smoothed = served_schemes(job, manifest, set(calibrated.values())), {}
    for layer in job.source.layers:
        if (scheme := calibrated.get(layer.name)) and not layer.scheme.down_rotation:
            helps = served[scheme].name in SMOOTHED_BY_DEFAULT and scheme.weights != layer.scheme.weights
            if recipe.smooth or helps:
                smoothed[layer.name] = served[scheme]
    return smoothed


def _activation_bits(scheme: Scheme) -> int:
    return scheme.activations.element.bits if scheme.activations else 16
