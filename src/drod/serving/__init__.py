"""`drod serve`: answers over HTTP, and a page for labelling photos. It needs the extra `serve`."""
