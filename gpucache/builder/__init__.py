"""The one pass: check images, tokenise, write and resume, locally or on Ray."""
