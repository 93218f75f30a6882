"""Picture size to geometry and tokens, and the batch's image keys. `protocol.py` is the seam."""
