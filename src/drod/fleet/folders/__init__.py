"""The folders that `drod fleet init` writes: one for the server, and one for each client."""
