"""What verify's tests share."""

from moeq.checkpoint.accuracy import read_accuracy
from moeq.checkpoint.record import read_record
from tests.support.faults import edit_json


def accuracy_of(folder):
    return read_accuracy(folder, read_record(folder))


def lose_source(folder):
    edit_json(folder / "moeq.json", source=str(folder.parent / "gone"))
