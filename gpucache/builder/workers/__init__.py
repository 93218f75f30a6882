"""Where steps 2 and 3 run: in this process, in forked ones, or on Ray."""
