"""Random changes to a JSON document, for property-based tests of what reads it."""

from hypothesis import strategies as st

SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner))


def mutated(document, data):
    """Return a JSON document with one member, at any depth, dropped or replaced."""
    if not isinstance(document, dict | list) or not document or not data.draw(st.integers(0, 7)):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    changed = document.copy()
    changed[key] = mutated(document[key], data)
    if not data.draw(st.integers(0, 7)):
        del changed[key]
    return changed
