"""Step 4, on the coordinator: the parts are joined into an index and a manifest."""
