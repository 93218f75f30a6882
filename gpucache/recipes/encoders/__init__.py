"""Example to tokens, at build time. `protocol.py` is the seam; LLaMA-Factory's is among the integrations."""
