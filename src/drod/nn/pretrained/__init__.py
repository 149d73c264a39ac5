"""Starting from timm's ResNets: finding the weights, sorting their channels, and cutting the tiers."""
