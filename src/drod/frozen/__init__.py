"""Learning on frozen encoders: clients send sums of features, and the server solves a linear head from them.

Nothing here imports PyTorch, except `from_timm` while it converts a name. A client needs only `features`,
`sums`, `calibration` and `client`, which use NumPy and ONNX Runtime.
"""
