"""Comparisons with peers and scale runs, for maintainers. docs/performance.md has the results."""
