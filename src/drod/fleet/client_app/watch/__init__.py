"""A client under `--watch`: it follows a folder of photos, and keeps a record of which are learnt."""
