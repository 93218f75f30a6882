"""One module for each trainer. Importing one imports that trainer."""
