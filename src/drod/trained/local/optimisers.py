"""SGD and AdamW as in `torch.optim`, applied to views, so that a step moves nothing outside its slice."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from drod.methods.clock import Clock
from drod.settings.schema import TrainSettings

_BETAS = (0.9, 0.999)
_EPS = 1e-8
_STEP_AT = (0.5, 0.75)
_STEP_FACTOR = 0.1

Slices = list[Tensor]


class Optimiser(NamedTuple):
    slots: int
    """How many numbers it keeps for each weight. They start each round at zero."""
    direction: Callable[[Slices, Slices, list[Slices], TrainSettings], Slices]
    """From gradients, weights and slots to what is subtracted at a rate of 1. Updates the slots."""


def choose_optimiser(train: TrainSettings) -> Optimiser:
    return Optimiser(4, _adamw) if train.optimiser == "adamw" else Optimiser(int(train.momentum > 0), _sgd)


def learning_rate(train: TrainSettings, clock: Clock) -> float:
    """The rate of a round. Every task starts the warm-up and the schedule anew."""
    if clock.round < train.warmup:
        return train.lr * (clock.round + 1) / (train.warmup + 1)
    done = (clock.round - train.warmup) / (clock.rounds - train.warmup)
    match train.schedule:
        case "constant":
            return train.lr
        case "cosine":
            return train.lr * (1 + math.cos(math.pi * done)) / 2
        case "step":
            return train.lr * _STEP_FACTOR ** sum(done >= share for share in _STEP_AT)


def _sgd(gradients: Slices, weights: Slices, slots: list[Slices], train: TrainSettings) -> Slices:
    if train.weight_decay:
        torch._foreach_add_(gradients, weights, alpha=train.weight_decay)
    if not train.momentum:
        return gradients
    [velocity] = slots
    torch._foreach_mul_(velocity, train.momentum)
    torch._foreach_add_(velocity, gradients)
    return velocity


def _adamw(gradients: Slices, weights: Slices, slots: list[Slices], train: TrainSettings) -> Slices:
    """Each weight has its own bias corrections, 1 − βⁿ, since smaller tiers' weights take more steps."""
    mean, square, mean_bias, square_bias = slots
    for beta, moment, bias in zip(_BETAS, (mean, square), (mean_bias, square_bias), strict=True):
        torch._foreach_mul_([*moment, *bias], beta)
        torch._foreach_add_(bias, 1 - beta)
    torch._foreach_add_(mean, gradients, alpha=1 - _BETAS[0])
    torch._foreach_addcmul_(square, gradients, gradients, value=1 - _BETAS[1])
    scale = torch._foreach_div(square, square_bias)
    torch._foreach_sqrt_(scale)
    torch._foreach_add_(scale, _EPS)
    torch._foreach_mul_(scale, mean_bias)
    steps = list(torch._foreach_div(mean, scale))
    if train.weight_decay:
        torch._foreach_add_(steps, weights, alpha=train.weight_decay)
    return steps
