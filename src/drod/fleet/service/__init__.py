"""A fleet's server under `--watch`: each update is a run that extends the version in service."""
