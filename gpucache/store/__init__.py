"""The cache format: manifest, shards and index. Described in docs/cache-format.md."""
