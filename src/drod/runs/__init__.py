"""The driver of every run, what it needs of a learner, the simulator, and the files in a run's folder."""

from pathlib import Path

CONFIG_FILE = "config.toml"
MODEL_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
CHECKPOINT_FILE = Path("checkpoint", "state.safetensors")
ENCODERS_FOLDER = "encoders"
RUNS_FOLDER = "runs"
"""In a client's folder."""
