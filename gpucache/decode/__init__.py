"""Encoded bytes to pixel tensors: two backends that give uint8, and one torch stage that finishes."""
