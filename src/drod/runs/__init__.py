"""The driver of every run, the simulator, and the files in a run's folder."""

CONFIG_FILE = "config.toml"
