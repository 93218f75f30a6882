"""Where the loader's samples come from. `protocol.py` is the seam."""
