"""What happened in one round."""

from dataclasses import dataclass, field

from drod.methods.clock import Clock


@dataclass
class RoundRecord:
    clock: Clock
    sent: list[int]
    """Bytes that each tier's clients sent."""
    received: list[int]
    clients: int = 0
    """Those that trained."""
    examples: int = 0
    loss_sum: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)
    """Whatever else is worth logging, by name."""
    warnings: list[str] = field(default_factory=list)
    has_loss: bool = True

    @property
    def loss(self) -> float | None:
        return self.loss_sum / self.examples if self.examples and self.has_loss else None

    @property
    def ends_task(self) -> bool:
        return self.clock.round == self.clock.rounds - 1
