"""Lets a rank read its own ring, whichever hook writes it."""

from collections import namedtuple

from rankwatch.client import session
from rankwatch.protocol.ring import RECORD, RECORD_FIELDS, Word
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE

Record = namedtuple("Record", [name for name, _ in RECORD_FIELDS])


def word(index):
    return session.current.recorder.writer.words[index]


def records(after=0):
    """The communications that began after so many operations, open or finished, in order."""
    writer = session.current.recorder.writer
    layout, memory = writer.layout, writer.memory
    rows = [memory[layout.open_offset : layout.log_offset]]  # first, since the log is newer
    head = word(Word.HEAD)
    for index in range(max(0, head - layout.log_slots, after - layout.open_slots), head):
        offset = layout.log_offset + index % layout.log_slots * RECORD.size
        rows.append(memory[offset : offset + RECORD.size])
    found = (Record(*row) for row in RECORD.iter_unpack(b"".join(rows)) if row[0])
    by_id = {each.id: each for each in found if each.id > after and each.op < FIRST_LIFECYCLE}
    return [by_id[number] for number in sorted(by_id)]
