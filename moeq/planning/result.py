"""What `plan` returns, which is also what `--json` prints."""

from typing import TypedDict


class Serving(TypedDict):
    """How one kind of GPU serves a choice. Sizes are for one GPU."""

    gpu: str
    engine: str
    fits: bool
    bytes_per_gpu: int
    """The weights and the KV cache."""
    weight_bytes: int
    kv_cache_bytes: int
    max_context: int
    """The most tokens whose KV cache fits beside the weights."""
    bytes_per_token: int
    """The weights that are read to generate one token."""
    arithmetic: str
    """The type of the activations in the experts' matmuls, such as "FP8"."""
    native: bool
    """Whether the chip multiplies the stored codes themselves. If not, a kernel widens them first."""
    kl: float
    """The KL divergence from the source that is to be expected, in nats a token."""
    kl_basis: str
    """Where that figure comes from."""
    kl_is_guessed: bool
    """Whether nothing close to this variant of the scheme was measured."""
    serve_command: str
    notes: list[str]


class Choice(Serving):
    """One checkpoint that loads on all the GPUs. What it has of `Serving` is that of the GPU with the least room."""

    scheme: str
    format: str
    bits: int
    """The width of an expert's codes."""
    tp: int
    extras: list[str]
    """The flags that quantize more than the experts."""
    calibrated: bool
    command: str | None
    """The `moeq quantize` or `moeq convert` that writes the checkpoint, or None if the source is served as it is."""
    checkpoint_bytes: int
    disk_bytes: int
    """The output, and what is still to be downloaded of the source."""
    servings: list[Serving]
    """One entry for each GPU, in the order given."""


class GpuRoom(TypedDict):
    """One kind of GPU, and the memory that a choice may take of each."""

    gpu: str
    engine: str
    room_bytes: int


class PlanResult(TypedDict):
    """The choices for one model on some GPUs."""

    model: str
    revision: str | None
    model_type: str
    source_bytes: int
    hardware: list[GpuRoom]
    gpus: int
    context: int
    choices: list[Choice]
    """The choices, best first."""
    unquantized: Choice | None
    """The source as it is, for comparison, if it is unquantized and loads."""
    gpus_needed: int | None
    """If nothing fits, the fewest GPUs on which something would. None if something fits, or no number would do."""
    kl_measured_on: str
    """The model on which the choices' KL was measured."""
    notes: list[str]
