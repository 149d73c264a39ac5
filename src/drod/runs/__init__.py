"""The driver of every run, the learners that it drives, the simulator, and the files in a run's folder."""

from pathlib import Path

CONFIG_FILE = "config.toml"
MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = Path("checkpoint", "state.safetensors")
ENCODERS_FOLDER = "encoders"
