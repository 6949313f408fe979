"""The choice between downloading a Hub model's shards and streaming them, made by the room on the disks."""

import logging
from collections.abc import Sequence

from moeq.checkpoint.free_space import Need, require_space, shortage
from moeq.checkpoint.reader import Checkpoint
from moeq.display.text import size_text
from moeq.errors import MoeqError

log = logging.getLogger("moeq")


def choose_streaming(source: Checkpoint, stream: bool | None, other_needs: Sequence[Need] = ()) -> bool:
    """Return whether to stream the shards that the cache lacks, or refuse a run that does not fit on the disks.

    With `stream` None, they are streamed if their download would not fit beside `other_needs`.
    """
    model, missing = source.location.model, source.location.missing_bytes(source.shards)
    download = download_need(source, "the source")
    if not (missing and source.can_stream):
        if missing and stream:
            raise MoeqError(f"The server of {model} ignores byte ranges, so it cannot be streamed. Leave out --stream.")
        require_space([*other_needs, download])
        return False
    if stream is False:
        require_space([*other_needs, download._replace(way_out=f"{download.way_out}, or give --stream")])
        return False
    if stream is None and not shortage([*other_needs, download]):
        return False
    require_space([*other_needs, download_need(source, "the source's side files", shards=False)])
    if stream is None:
        log.warning(f"Streaming {model}, since there is no room to download its {size_text(missing)} of shards.")
    return True


def open_streaming(model: str, revision: str | None) -> Checkpoint:
    """Open a model of which only a part will be read. It is downloaded only if its server ignores byte ranges."""
    checkpoint = Checkpoint.open(model, revision, weights=False)
    if not checkpoint.can_stream:
        require_space([download_need(checkpoint, model)])
        checkpoint.fetch()
    return checkpoint


def download_need(checkpoint: Checkpoint, what: str, shards: bool = True) -> Need:
    """Return the room that `checkpoint.fetch` takes in the Hub cache."""
    nbytes = checkpoint.location.missing_bytes(checkpoint.hub_files(shards))
    return Need(f"the download of {what}", checkpoint.folder, nbytes, "set HF_HUB_CACHE to another disk")
