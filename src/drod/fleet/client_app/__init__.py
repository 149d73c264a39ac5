"""A fleet's client: it answers the server's messages, with its images and its state on its own disk."""
