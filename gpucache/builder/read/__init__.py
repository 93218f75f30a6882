"""Step 1: rows are read and their images found, by workers where they can, and then cut into chunks."""
