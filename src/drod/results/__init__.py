"""What a run reports: the schema of `results.json`, the metrics, and the run's page. No PyTorch."""
