"""One module for each file format that a document is written in."""
