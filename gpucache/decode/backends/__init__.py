"""What turns encoded bytes into uint8 pictures: `protocol.py` is the seam, and `table.py` lists them."""
