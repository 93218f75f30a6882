"""`python -m gpucache.bench`: gpucache beside the loaders that people start with, on their own data."""
