"""The loader, and the three public parts that can be used apart from it. Start at `loader.py`."""
