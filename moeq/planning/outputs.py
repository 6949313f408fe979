"""The checkpoints that a plan can offer: the source itself, or what one command would write from it."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode
from typing import Self

from moeq.checkpoint.reader import Checkpoint
from moeq.display.shell import command_for
from moeq.engines import CheckpointTraits
from moeq.errors import MoeqError
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.checkpoints.registry import READ_FORMATS
from moeq.formats.schemes import Scheme
from moeq.json_types import Json
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import outline, tensor_bytes
from moeq.pipeline.recipe import load_recipe


@dataclass(frozen=True)
class Output:
    """A checkpoint as its plan describes it."""

    manifest: OutputManifest
    """Its layers and modules, and its tensors outside the routed experts."""
    traits: CheckpointTraits
    nbytes: int
    flags: Json = field(default_factory=dict)
    """The flags of the command that writes it, by their keywords. The source has none, and a conversion no scheme."""

    @classmethod
    def of_source(cls, source: Checkpoint) -> Self:
        linears = {module: linear.scheme for module, linear in source.linears.items()}
        names = [one.name for one in source.tensor_ranges(source.other_shapes)]
        manifest = OutputManifest(
            {layer.name: layer.codec for layer in source.layers},
            linears,
            tensors={name: source.tensors[name] for name in names},
            kv_cache=source.kv_cache,
        )
        return cls(manifest, CheckpointTraits.of(source.model_type, source.format.name, manifest), source.nbytes)

    @classmethod
    def planned(cls, source: Checkpoint, flags: Json) -> Self | None:
        """Return what the command with `flags` would write, or None if it would be refused."""
        try:
            job = make_job(source, load_recipe(**flags), lossless="scheme" not in flags)
            manifest, nbytes = outline(job), tensor_bytes(job)
        except MoeqError:
            return None
        return cls(manifest, CheckpointTraits.of(source.model_type, job.format.name, manifest), nbytes, flags)

    @property
    def scheme(self) -> Scheme:
        """The scheme of most layers."""
        return mode(codec.scheme for codec in self.manifest.layers.values())

    @property
    def kernel_ready(self) -> bool:
        return READ_FORMATS[self.traits.format].kernel_ready

    def folder(self, source: Checkpoint) -> str:
        """Return the folder that the command writes: one here, or beside the source if here is inside it."""
        made = self.scheme.name if "scheme" in self.flags else self.flags.get("engine")
        name = "-".join(filter(None, [source.location.name, made, self.flags.get("target")])).lstrip("-")
        return str(source.folder.parent / name) if Path.cwd().is_relative_to(source.folder) else name

    def command(self, source: Checkpoint, model: str, revision: str | None) -> str | None:
        """Return the shell command that writes the checkpoint from `model`, or None for the source itself."""
        if not self.flags:
            return None
        verb = "quantize" if "scheme" in self.flags else "convert"
        options = [word for key, value in (self.flags | {"revision": revision}).items() for word in option(key, value)]
        return command_for(f"moeq {verb} {{model}} ", model) + shlex.join([*options, "-o", self.folder(source)])


def option(key: str, value: object) -> list[str]:
    """Return the words of a command line for one keyword."""
    flag = f"--{key.replace('_', '-')}"
    if value is None:
        return []
    return [flag] if value is True else [flag, str(value)]
