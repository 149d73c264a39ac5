"""The schema of `results.json`, the metrics, and the rendering of reports. Imports no PyTorch."""
