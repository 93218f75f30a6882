"""The one pass from files to a cache.

`build.py` turns the user's options into a job, and `coordinator.py` takes it through four steps:

1. `read` cuts the rows into chunks. `reuse` then says whether an earlier build has done that chunk.
2. `images` and
3. `tokens` turn each other chunk into two shards and a part, on one of the `workers`.
4. `publish` joins the parts into the index and the manifest.
"""
