"""The table of DROD against width slicing on each backbone."""

from docs.rebuild.markdown import spread, table
from docs.rebuild.runs import DROD, FLEET_AND_TIERS, WIDTH, name_of, seeds_of


def backbones() -> str:
    """Seed 0 in every row, since only the ResNet has more."""
    rows = []
    for backbone in ("resnet18", "mobilenetv2", "vit_tiny"):
        for arm in (DROD, WIDTH):
            runs = {
                seed: run for seed, run in seeds_of(arm | {"model.backbone": backbone}).items() if not seed
            }
            if runs:
                scores = [spread(runs, score) for score in FLEET_AND_TIERS.values()]
                rows.append([f"`{backbone}`, {name_of(arm)}", *scores])
    return table(["At `laptop`, seed 0", *FLEET_AND_TIERS], rows)


TABLES = (backbones,)
