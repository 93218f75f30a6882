"""What of a sample is kept, and how sequences become a batch. `protocol.py` is the seam."""
