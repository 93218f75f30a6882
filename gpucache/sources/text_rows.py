"""Plain text, one document to a line, as the `datasets` library reads it."""

from collections.abc import Iterator

from gpucache.errors import RowError
from gpucache.sources.file_source import FileSource
from gpucache.sources.source import Row


class TextSource(FileSource):
    def rows(self) -> Iterator[Row]:
        with self.text() as text:
            for line in self.lines(text):
                if isinstance(line, RowError):
                    yield line
                elif line.strip():
                    yield {"text": line.removesuffix("\n")}
