"""Starting from timm's MobileNetV2 and ResNets: finding the weights and sorting their channels."""
