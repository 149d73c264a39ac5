"""Settings for the tiers and their clients."""

from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from drod.settings.limits import parse_limit
from drod.settings.section import CountOrZero, Section, Share

MAX_TIERS = 64
MAX_CLIENTS = 100_000


class FleetSettings(Section):
    budgets: Annotated[tuple[Share, ...], Field(min_length=1, max_length=MAX_TIERS)] = (1.0, 0.25, 0.0625)
    limits: Annotated[tuple[str, ...], Field(max_length=MAX_TIERS)] = ()
    """What each tier may cost, such as `2 MB`. If given, the budgets are worked out from these."""
    clients: tuple[CountOrZero, ...] = (3, 3, 4)
    roster: dict[str, CountOrZero] = Field(default_factory=dict, max_length=MAX_CLIENTS)
    participation: Share = 1.0
    compression: bool = False
    """Whether weights are sent in 8 bits, and their changes in 4."""

    @model_validator(mode="before")
    @classmethod
    def _one_budget_for_each_limit(cls, given: Any) -> Any:
        """Give each limit a placeholder budget. The real ones depend on the network and its classes."""
        limits = given.get("limits") if isinstance(given, dict) else None
        if not (limits and isinstance(limits, list | tuple)):
            return given
        if isinstance(budgets := given.get("budgets"), list | tuple) and len(budgets) == len(limits):
            return given
        return given | {"budgets": [1 / (tier + 1) for tier in range(min(len(limits), MAX_TIERS))]}

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        tiers = len(self.budgets)
        for limit in self.limits:
            parse_limit(limit)
        if any(larger <= smaller for larger, smaller in pairwise(self.budgets)):
            raise ValueError(f"fleet.budgets must fall from the largest tier down, not {list(self.budgets)}")
        for name, tier in self.roster.items():
            if tier >= tiers:
                raise ValueError(f"fleet.roster puts {name} in tier {tier}, but tiers are 0 to {tiers - 1}")
        if not self.roster and len(self.clients) != tiers:
            raise ValueError(
                f"fleet.clients has {len(self.clients)} counts and "
                f"fleet.{'limits' if self.limits else 'budgets'} has {tiers} tiers. "
                "Give one count for each tier"
            )
        if not self.roster and not 1 <= sum(self.clients) <= MAX_CLIENTS:
            raise ValueError(f"fleet.clients must add up to between 1 and {MAX_CLIENTS:,}")
        return self

    def participants(self) -> int:
        """How many clients take part in each round."""
        return max(1, round(self.participation * (len(self.roster) or sum(self.clients))))

    def counts(self) -> tuple[int, ...]:
        """The clients in each tier. With a roster, `clients` is not read, and may say otherwise."""
        tiers = Counter(self.roster.values())
        return tuple(tiers[tier] for tier in range(len(self.budgets))) if self.roster else self.clients

    def members(self) -> dict[str, int]:
        """Each client's name and tier. A client's id is its index in this order."""
        if self.roster:
            return dict(sorted(self.roster.items(), key=lambda member: (member[1], member[0])))
        tiers = [tier for tier, count in enumerate(self.clients) for _ in range(count)]
        return {str(client): tier for client, tier in enumerate(tiers)}
