"""Networks: backbones, their slices and the merge, pretrained weights, and the kernels that run them."""
