"""The cache format, described in docs/cache-format.md. Start at `cache.py`.

This package is the format's one owner. Each stored thing is converted field by field, so that no Python class
doubles as a format, and adding a field to one changes no byte.
"""
