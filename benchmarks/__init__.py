"""Speed and memory of drod beside plain PyTorch and pfl. `python -m benchmarks --help` lists the parts."""
