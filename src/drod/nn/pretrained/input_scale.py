"""Adapts weights that were trained under another mean and deviation of the pixels than drod's."""

from pathlib import Path

import torch
from pydantic import BaseModel, FiniteFloat, ValidationError

from drod._utils.errors import DrodError
from drod.nn.backbones.convolutional import conv_wiring
from drod.nn.model import TierModel
from drod.nn.preprocessing import MEAN, STD
from drod.settings.section import Positive


class InputScale(BaseModel):
    """Of each colour, for pixels from 0 to 1."""

    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = MEAN
    std: tuple[Positive, Positive, Positive] = STD


class _TimmConfig(InputScale):
    """Older files have the figures at the top."""

    pretrained_cfg: InputScale | None = None


def read_input_scale(config: Path | None) -> InputScale:
    """What timm's `config.json` says, or ImageNet's figures if there is none."""
    try:
        found = _TimmConfig.model_validate_json(config.read_text("utf-8-sig") if config else "{}")
    except (OSError, UnicodeDecodeError, ValidationError) as error:
        raise DrodError(
            f"model.pretrained: {config} is not timm's JSON, with a mean and a std of three numbers each. "
            "Get it again, or delete it if the weights expect ImageNet's."
        ) from error
    return found.pretrained_cfg or found


def for_our_inputs(model: TierModel, theirs: InputScale) -> TierModel:
    """`model` with the difference folded into its stem. Only the colour of the padding then differs."""
    name, std = conv_wiring(model.layout).stem.name, torch.tensor(theirs.std)
    # Their input is ours times `gain`, plus `offset`.
    gain, offset = torch.tensor(STD) / std, (torch.tensor(MEAN) - torch.tensor(theirs.mean)) / std
    filters, (mean, variance) = model.weights[f"{name}.weight"], model.statistics[name]
    return TierModel(
        model.layout,
        model.weights | {f"{name}.weight": filters * gain[:, None, None]},
        model.statistics | {name: torch.stack([mean - filters.sum(dim=(2, 3)) @ offset, variance])},
    )
