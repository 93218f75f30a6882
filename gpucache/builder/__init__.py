"""The one pass from files to a cache.

`build.py` turns the user's options into a job, and `coordinator.py` takes it through four steps:

1. `read` packs the rows into bundles, which `feed.py` has the `workers` do where it can, and cuts those into
   chunks. `dispatch.py` hands each chunk to a worker, where `reuse` may find it done already.
2. `images` and
3. `tokens` turn each other chunk into two shards and a part.
4. `publish` joins the parts into the index and the manifest.
"""
