"""What turns encoded bytes into uint8 pictures."""
