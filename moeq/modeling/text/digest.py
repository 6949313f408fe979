"""The digest by which a record names its calibration text."""

import hashlib
import json
from collections.abc import Iterator

from moeq.modeling.text.chat import Chat
from moeq.modeling.text.files import Document, TextPath, read_documents


def text_digest(path: TextPath, column: str | None = None) -> str:
    """Return a SHA-256 of all of a text's documents, whatever the file's name, line ends or compression.

    Records hold it, so what it covers must not change: each text, and each chat's `plain_messages`, as JSON.
    """
    digest = hashlib.sha256()
    for document in read_documents(path, column):
        for piece in _as_json(document):
            digest.update(piece.encode())
    return digest.hexdigest()


def _as_json(document: Document) -> Iterator[str]:
    """Yield the JSON of a document in pieces, so that a long text need not be in memory."""
    if isinstance(document, Chat):
        yield json.dumps(document.plain_messages(), ensure_ascii=False)
        return
    yield '"'
    for piece in document:
        yield json.dumps(piece, ensure_ascii=False)[1:-1]
    yield '"'
