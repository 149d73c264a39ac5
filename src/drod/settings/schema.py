"""Every setting with its range. The defaults are the `paper` preset, and never change."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from drod.settings.data import DataSettings
from drod.settings.section import (
    BelowOne,
    Count,
    CountOrZero,
    Integer,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
)

MAX_TIERS = 64
MAX_CLIENTS = 100_000


class ModelSettings(Section):
    backbone: Literal["resnet18", "resnet34", "resnet50"] = "resnet18"
    width: Annotated[Integer, Field(ge=1, le=65_536)] = 64
    stem: Literal["small", "imagenet"] = "small"


class FleetSettings(Section):
    budgets: Annotated[tuple[Share, ...], Field(min_length=1, max_length=MAX_TIERS)] = (1.0, 0.25, 0.0625)
    clients: tuple[CountOrZero, ...] = (3, 3, 4)
    roster: dict[str, CountOrZero] = Field(default_factory=dict, max_length=MAX_CLIENTS)
    participation: Share = 1.0

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        tiers = len(self.budgets)
        if any(larger <= smaller for larger, smaller in pairwise(self.budgets)):
            raise ValueError(f"fleet.budgets must fall from the largest tier down, not {list(self.budgets)}")
        for name, tier in self.roster.items():
            if tier >= tiers:
                raise ValueError(f"fleet.roster puts {name} in tier {tier}, but tiers are 0 to {tiers - 1}")
        if not self.roster and len(self.clients) != tiers:
            raise ValueError(
                f"fleet.clients has {len(self.clients)} counts and fleet.budgets has {tiers} tiers. "
                "Give one count for each tier"
            )
        if not self.roster and not 1 <= sum(self.clients) <= MAX_CLIENTS:
            raise ValueError(f"fleet.clients must add up to between 1 and {MAX_CLIENTS:,}")
        return self

    def participants(self) -> int:
        """How many clients take part in each round."""
        return max(1, round(self.participation * (len(self.roster) or sum(self.clients))))

    def members(self) -> dict[str, int]:
        """Each client's name and tier. A client's id is its place in this order."""
        if self.roster:
            return dict(sorted(self.roster.items(), key=lambda member: (member[1], member[0])))
        tiers = [tier for tier, count in enumerate(self.clients) for _ in range(count)]
        return {str(client): tier for client, tier in enumerate(tiers)}


class MethodSettings(Section):
    geometry: str = "drod"
    theta: Annotated[Number, Field(ge=0, le=1)] = 0.5
    scheme: str = "fjord"
    server: str = "mean"
    match: Literal["flops", "params"] = "flops"
    recipe: Literal["paper"] = "paper"


class ContinualSettings(Section):
    method: str = "er"
    buffer: CountOrZero | tuple[CountOrZero, ...] = 6400
    buffer_split: Literal["equal", "capacity"] = "equal"


class TrainSettings(Section):
    rounds: Count = 10
    epochs: Annotated[Integer, Field(ge=1, le=10_000)] = 1
    batch: Count = 32
    lr: Positive = 0.1
    momentum: BelowOne = 0.0
    weight_decay: NonNegative = 0.0
    prior_correction: bool = False
    recalibrate: bool = False


class RuntimeSettings(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda|cuda:\d{1,2})$")] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    workers: Literal["auto"] | Annotated[Integer, Field(ge=1, le=1024)] = "auto"
    cores: Literal["auto"] | Annotated[Integer, Field(ge=1, le=1024)] = "auto"
    kernels: Literal["fast", "reference"] = "fast"
    cuda_graphs: bool = False
    tensorboard: bool = False


class Settings(Section):
    """All the settings of one run, by section."""

    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    plugins: tuple[str, ...] = ()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    fleet: FleetSettings = FleetSettings()
    method: MethodSettings = MethodSettings()
    continual: ContinualSettings = ContinualSettings()
    train: TrainSettings = TrainSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        buffer, tiers = self.continual.buffer, len(self.fleet.budgets)
        if isinstance(buffer, tuple) and len(buffer) != tiers:
            raise ValueError(
                f"continual.buffer lists {len(buffer)} sizes and fleet.budgets has {tiers} tiers. "
                "Give one size for each tier, or one total"
            )
        if self.data.crop_padding > self.data.image_size:
            raise ValueError("data.crop_padding must not exceed data.image_size, or crops would be blank")
        return self
