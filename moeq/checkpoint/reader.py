"""An opened checkpoint: what it holds, and reads of its tensors and experts. Reads are safe from many threads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from moeq.checkpoint.consistency import loading_problems
from moeq.checkpoint.diagnosis import check_is_merged, no_experts_message
from moeq.checkpoint.discovery import find_layers
from moeq.checkpoint.documents import read_json
from moeq.checkpoint.index import INDEX, open_shards
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.location import Location, locate
from moeq.checkpoint.other_modules import find_linears, unread_codes
from moeq.checkpoint.placed_source import PlacedSource
from moeq.checkpoint.side_files import SideFiles, find_side_files
from moeq.checkpoint.tensor_source import TensorRange, TensorSource
from moeq.errors import MoeqError
from moeq.families import family_of
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.placement import rank_folder
from moeq.formats.checkpoints.registry import QUANT_CONFIG_FILES, UNDECLARED, UNQUANTIZED, format_of
from moeq.formats.checkpoints.replaced_keys import model_config
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.formats.fields import Matrix
from moeq.formats.layouts.values import to_float32
from moeq.formats.tensor import Expert

CONFIG = "config.json"
Allocate = Callable[[int], np.ndarray]
"""A function that returns a buffer of a given number of bytes, for a read to fill."""
NEW_BYTES: Allocate = partial(np.empty, dtype=np.uint8)


class Checkpoint:
    """A model's config and tensors.

    Every tensor belongs to the routed experts of one of `layers`, to one of `linears`, which are the other modules that
    are quantized, to `kv_cache`, which is None unless the KV cache is quantized, or to `others`. `tensors` and
    `config` are the model's own, even where a format stores them otherwise; `documents` are the files as they are.
    """

    def __init__(self, location: Location) -> None:
        self.location, self.folder = location, location.folder
        self._shard_set = open_shards(location)
        self.tensors = self._shard_set.tensors
        self._source: TensorSource | PlacedSource = TensorSource(self._shard_set.shards, self.tensors)
        present = [name for name in QUANT_CONFIG_FILES if location.has(name)]
        self.documents = {name: read_json(self.folder / name) for name in (CONFIG, *present)}
        try:
            self.config = model_config(self.documents[CONFIG])
            self.format = format_of(CheckpointMetadata(self.documents, self.tensors))
            self._undo_placements()
            self._classify(CheckpointMetadata(self.documents, self.tensors))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            # Configs are free-form, so they are not validated key by key before the tables read them.
            raise MoeqError(
                f"{self.folder / CONFIG} lacks a key or has a value that does not fit the tensors "
                f"({type(error).__name__}: {error}). Restore the config that came with these weights."
            ) from error

    def _undo_placements(self) -> None:
        """Give the tensors the model's own names and shapes, if the format stores them otherwise."""
        shards, stored = self._shard_set.shards, self._shard_set.tensors
        if placements := self.format.find_placements(CheckpointMetadata(self.documents, stored)):
            self._source = PlacedSource(TensorSource(shards, stored), placements)
            self.tensors = {
                name: replace(stored[placement.names[0]], shape=placement.tensor.shape)
                for name, placement in placements.items()
            }
        elif rank_folder(0) + INDEX in self._shard_set.entries:
            raise MoeqError(f"{self.location.model} is cut into a folder for each rank. Start from the whole model.")

    def _classify(self, metadata: CheckpointMetadata) -> None:
        """Find the family, and sort the tensors into `layers`, `linears`, `kv_cache` and `others`."""
        check_is_merged(self.location.model, metadata)
        self.family = family_of(self.config)
        self.layers = find_layers(metadata, self.format, self.family)
        if not self.layers:
            raise MoeqError(no_experts_message(self.location.model, metadata))
        if self.format is UNQUANTIZED and any(layer.is_quantized for layer in self.layers):
            self.format = UNDECLARED
        taken = self._expert_tensors()
        rest = [name for name in self.tensors if name not in taken]
        self.linears = find_linears(metadata, self.format, self.layers, rest)
        taken.update(module + suffix for module, linear in self.linears.items() for suffix in linear.codec.types)
        self.kv_cache = self.format.read_kv_cache(metadata, [name for name in self.tensors if name not in taken])
        taken.update(self.kv_cache.tensors if self.kv_cache else ())
        self.others = [name for name in self.tensors if name not in taken]
        self.unread_codes = unread_codes(metadata, self.others, self.linears)

    def _expert_tensors(self) -> set[str]:
        """Return the names of the tensors of all the routed experts."""
        return {name for layer in self.layers for name in layer.codec.tensors(layer.name)}

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None, weights: bool = True) -> "Checkpoint":
        """Open a folder or a Hub id. Without `weights`, a Hub model is not downloaded, and reads of it are streamed."""
        checkpoint = cls(locate(model, revision))
        if weights:
            checkpoint.fetch()
        return checkpoint

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def nbytes(self) -> int:
        """The total size of the stored tensors."""
        return sum(tensor.nbytes for tensor in self._shard_set.tensors.values())

    @property
    def shards(self) -> list[str]:
        """The names of the files that hold the tensors."""
        return sorted({tensor.file for tensor in self._shard_set.tensors.values()})

    @property
    def other_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor outside the routed experts, as if it were not quantized."""
        shapes = {name: self.tensors[name].shape for name in self.others}
        return shapes | {f"{module}.weight": linear.shape for module, linear in self.linears.items()}

    @cached_property
    def side_files(self) -> SideFiles:
        """The files beside the weights, config.json among them. Those of a Hub model are all present after `fetch`."""
        experts = self._expert_tensors()
        blocks = tuple(f"{layer.name}.experts." for layer in self.layers)

        def is_expert(name: str) -> bool:
            return name in experts or name.startswith(blocks)

        weight_files = {*self._shard_set.shards, *self._shard_set.entries}
        return find_side_files(self.location, weight_files, self.nbytes, is_expert)

    @property
    def can_stream(self) -> bool:
        """Whether the shards that are not on the disk can be read by byte ranges."""
        return self._source.can_stream

    def hub_files(self, shards: bool) -> list[str]:
        """Return the files that `fetch` puts in the Hub cache: the side files, and the shards if `shards`."""
        if self.location.hub_id is None or self.location.offline:
            return []
        return [*self.shards, *self.side_files.sizes] if shards else [*self.side_files.sizes]

    def fetch(self, shards: bool = True) -> None:
        """Download what is still missing of a Hub model. Without `shards`, those are left to be streamed."""
        self.location.fetch(self.hub_files(shards))

    def check_loadable(self) -> None:
        """Refuse a checkpoint whose headers show that it is not the whole model that its config describes.

        Opening does not check this, since a part of a model is enough to inspect it or to run one of its layers.
        """
        if problem := next(loading_problems(self.config, self.family, self.layers, self.other_shapes), None):
            raise MoeqError(
                f"{self.location.model} cannot be loaded as a model: {problem}. "
                "Fetch or export it again, or mend config.json."
            )

    def layer(self, index: int) -> Layer:
        """Return the MoE block of decoder layer `index`."""
        for layer in self.layers:
            if layer.index == index:
                return layer
        indexes = ", ".join(str(layer.index) for layer in self.layers)
        raise MoeqError(f"Layer {index!r} of {self.location.model} has no experts. These layers have: {indexes}.")

    def read(self, name: str, offset: int = 0, length: int | None = None, allocate: Allocate = NEW_BYTES) -> np.ndarray:
        """Return a tensor's bytes, or `length` of them from `offset` on.

        They are copied, not mapped, so the memory is given back with the array.
        """
        tensor = self.tensors[name]
        data = allocate(tensor.nbytes - offset if length is None else length)
        self._source.read_into(name, offset, data)
        return data

    def prefetch(self, ranges: Iterable[TensorRange]) -> AbstractContextManager[None]:
        """Declare what a `with` block reads, in about its order, so that a streamed model's bytes are fetched ahead."""
        return self._source.prefetch(ranges)

    def tensor_ranges(self, names: Iterable[str]) -> Iterator[TensorRange]:
        """Yield the ranges of whole tensors. The `.weight` of a module in `linears` stands for all of its tensors."""
        for name in names:
            module = name.removesuffix(".weight")
            stored = [module + one for one in self.linears[module].codec.types] if module in self.linears else [name]
            yield from (TensorRange(one, 0, self.tensors[one].nbytes) for one in stored if one in self.tensors)

    def expert_ranges(
        self, layer: Layer, indexes: Iterable[int] | None = None, rank: int | None = None
    ) -> Iterator[TensorRange]:
        """Yield the ranges of a layer's experts at `indexes`, or of all, for one tensor-parallel `rank`, or for all."""
        for index in range(layer.shape.count) if indexes is None else indexes:
            yield from map(TensorRange._make, layer.codec.ranges(layer.name, index, rank))

    def read_expert(self, layer: Layer, index: int, allocate: Allocate = NEW_BYTES) -> Expert[np.ndarray]:
        """Return one expert in plain order, whatever the format, layout and tensor-parallel size on disk."""
        return layer.codec.decode(layer.name, index, partial(self.read, allocate=allocate))

    def read_linear(self, module: str) -> Matrix:
        """Return the weight of a module in `linears`, still quantized."""
        return self.linears[module].codec.decode(lambda suffix: self.read(module + suffix), module)

    def read_floats(self, name: str) -> np.ndarray:
        """Return the values of a small float tensor, such as a bias or a KV cache's scale, as flat float32."""
        element = WEIGHT_ELEMENTS[self.tensors[name].dtype]
        return to_float32(self.read(name).view(f"u{element.packed_bytes(1)}"), element)
