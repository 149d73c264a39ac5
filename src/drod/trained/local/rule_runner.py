"""Calls the hooks of a run's client rules during one client's round, and holds their tensors meanwhile."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drod._utils.errors import DrodError
from drod.methods.arguments import Batch
from drod.methods.client_rules import ClientRule, LocalStep, RoundEnd
from drod.methods.client_rules.extras import Extras, padded, still_valid
from drod.methods.experiment import Experiment
from drod.methods.named import Kept, check_like
from drod.nn.engine import AnyKernels
from drod.nn.ladder import Ladder
from drod.nn.tensors import Tensors, all_finite, prefixed, under
from drod.trained.messages import Request

# Tasks are renumbered in a long chain of extensions, so a task is known by the round that it began with.
_TASK_START = "task_start"


class RuleRunner:
    def __init__(
        self, experiment: Experiment, ladder: Ladder, kernels: AnyKernels, request: Request, stored: Tensors
    ) -> None:
        """`stored` is the client's `ClientState.kept`, which is left as it is."""
        self._rules = experiment.client_rules
        self._tiers = experiment.tiers_run_by(request.tier)
        self._keeps = Extras(self._rules, "keeps", ladder.layouts)
        self._sends = Extras(self._rules, "sends", ladder.layouts)
        self._task_start = request.clock.elapsed - request.clock.round
        stored = still_valid(stored, self._rules, int(stored.get(_TASK_START, -1)) != self._task_start)
        channels = under("channels", request.tensors)
        self._selection = self._keeps.selection(self._tiers, channels)
        # A client whose channels change keeps a tensor of the global size, and works on its part of that.
        room = self._keeps.whole if channels else self._selection.layout
        sizes = {name: room.sizes[name] for name in self._selection.layout.sizes}
        self._stored = padded(stored, sizes, request.classes.current.device)
        self._kept, self._shared = (
            {name: kernels.working_copy(tensor) for name, tensor in tensors.items()}
            for tensors in (self._selection.take(self._stored), under("shared", request.tensors))
        )
        self._views: dict[tuple[str, int], dict[str, Any]] = {}

    def changed(self, batches: Iterable[Batch], rng: np.random.Generator) -> Iterator[Batch]:
        for batch in batches:
            for rule in self._rules.values():
                batch = _checked_batch(rule.change_batch(batch, rng), batch, rule)
            yield batch

    def in_step(self, tier: int, **fields: Any) -> list[tuple[ClientRule, LocalStep]]:
        """Each rule with its view of a step. `fields` are those that all rules see alike."""
        return [
            (rule, LocalStep(tier=tier, **self._own_fields(role, tier), **fields))
            for role, rule in self._rules.items()
        ]

    def end_round(self, make_end: Callable[..., RoundEnd], has_diverged: bool) -> tuple[Tensors, Tensors]:
        """The tensors for the reply, and those to keep. `make_end` takes `tier`, `kept` and `shared`."""
        sent: Tensors = {}
        kept: Tensors = {}
        for role, rule in self._rules.items():
            for tier in self._keeps.tiers(role, self._tiers):
                end = make_end(tier=tier, **self._own_fields(role, tier))
                label = f"{type(rule).__name__}.end_round(…)"
                with torch.no_grad():
                    values = rule.end_round(end)
                values = {} if values is None else values
                check_like(end.shared, values, label)
                sent |= self._sends.pack(role, tier, values)
                kept |= self._keeps.pack(role, tier, end.kept)
                if not (has_diverged or all_finite(sent)):
                    raise DrodError(f"{label} returned values that are not finite. Does it divide by zero?")
        kept = {name: self._put_back(name, part) for name, part in kept.items()}
        return prefixed("shared", sent), kept and kept | {_TASK_START: torch.tensor(self._task_start)}

    def _own_fields(self, role: str, tier: int) -> Mapping[str, Any]:
        if (role, tier) not in self._views:
            self._views[role, tier] = {
                "kept": Kept(self._keeps.unpack(role, tier, self._kept)),
                "shared": self._sends.unpack(role, tier, self._shared),
            }
        return self._views[role, tier]

    def _put_back(self, name: str, part: Tensor) -> Tensor:
        whole = self._stored[name].clone()
        whole[self._selection.index(name)] = part
        return whole


def _checked_batch(new: Any, old: Batch, rule: ClientRule) -> Batch:
    hook = f"{type(rule).__name__}.change_batch"
    if not isinstance(new, Batch):
        raise DrodError(f"{hook} must return the batch, as in `return replace(batch, images=...)`.")
    if (new.images.shape, new.labels.shape, new.parts) != (old.images.shape, old.labels.shape, old.parts):
        raise DrodError(f"{hook} must keep the batch's parts, and the shapes of its images and labels.")
    if new.targets is not None and new.targets.shape != (size := (len(old.labels), len(old.log_prior))):
        raise DrodError(f"{hook} gave targets of shape {tuple(new.targets.shape)}, not {size}.")
    return new if new.images.dtype == old.images.dtype else replace(new, images=new.images.float())
