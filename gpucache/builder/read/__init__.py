"""Step 1, on the coordinator: rows become chunks, and their images are found and numbered."""
