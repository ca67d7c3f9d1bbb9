"""How much is read before an import is refused. docs/importing.md states the same."""

MAX_FILES = 200_000
MAX_TOTAL_BYTES = 256 << 30  # after expansion
MAX_NESTING = 8  # layers of archive and compression; a .tar.gz is two
MAX_EXPANSION = 500  # times an archive's size, on top of the next
FREE_EXPANSION_BYTES = 64 << 20
MAX_DOCUMENT_BYTES = 256 << 20  # a dump, a RAS report, or one value in a trace
MAX_LINE_CHARS = 1 << 20  # a longer line is read in pieces
MAX_EVENTS = 100_000_000
MAX_UPLOAD_BYTES = 16 << 30
