"""Where pieces are read and chunks are built: in this process, in forked ones, or on Ray."""
