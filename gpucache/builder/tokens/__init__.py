"""Step 3, on a worker: a chunk's examples are tokenised and written to a shard."""
