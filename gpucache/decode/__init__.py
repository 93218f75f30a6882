"""Encoded bytes to pixel tensors: a backend gives uint8 pictures, and one torch stage finishes them.

Start at `engine.py`.
"""
