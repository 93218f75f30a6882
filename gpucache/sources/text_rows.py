"""Plain text, one document to a line, as the `datasets` library reads it."""

from collections.abc import Iterator

from gpucache.errors import RowError
from gpucache.sources.line_source import LineSource
from gpucache.sources.source import Row


class TextSource(LineSource):
    def rows(self) -> Iterator[Row]:
        for line in self.counted_lines():
            if isinstance(line, RowError):
                yield line
            elif line.strip():
                yield {"text": line.removesuffix("\n")}
