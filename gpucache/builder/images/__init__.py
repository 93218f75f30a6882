"""Step 2, on a worker: a chunk's images are read, checked and written to a shard."""
