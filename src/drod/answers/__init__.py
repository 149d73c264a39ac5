"""When an answer can be trusted, and which labels look wrong. Both learners share it, without PyTorch."""
