"""Comparisons with peers and scale runs, for maintainers. The README beside it has the method."""
