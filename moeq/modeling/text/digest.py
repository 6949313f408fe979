"""The digest by which a record names its calibration text."""

import hashlib
import json
from collections.abc import Iterator

from moeq.modeling.text.chat import Chat
from moeq.modeling.text.files import Document, TextPath, read_documents


def text_digest(source: TextPath) -> str:
    """A SHA-256 of all the documents, whatever the file's name, line ends or compression.

    Records hold it, so what it covers must not change: each text, and each chat's `plain_messages`, as JSON.
    """
    digest = hashlib.sha256()
    for document in read_documents(source):
        for piece in _as_json(document):
            digest.update(piece.encode())
    return digest.hexdigest()


def _as_json(document: Document) -> Iterator[str]:
    if isinstance(document, Chat):
        yield json.dumps(document.plain_messages(), ensure_ascii=False)
        return
    yield '"'
    for piece in document:
        yield json.dumps(piece, ensure_ascii=False)[1:-1]
    yield '"'
