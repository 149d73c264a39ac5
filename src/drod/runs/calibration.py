"""After the last task: settle each tier's rule on the held-out images, wherever those are."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import compress

import numpy as np

from drod._utils.errors import listing
from drod.answers.calibration import Halves, fit_warnings, is_clearly_worse, settle, shortfall
from drod.answers.evidence import SIZE, Evidence, Labelled, count_halves
from drod.answers.output import Outputs
from drod.answers.rule import Rule
from drod.data import Scenario
from drod.data.dataset import Images, Integers
from drod.data.digests import digests
from drod.exchange.messages import EvidenceRequest, Plan, Question
from drod.exchange.payload import Payload, is_like, under
from drod.exchange.query import CountsQuery
from drod.exchange.rounds import Exchange
from drod.exchange.transport import Instruction
from drod.privacy.fixed_point import Arrays
from drod.runs.learner import Client, Server
from drod.runs.model import chunks

# The outputs of so many held-out images stay in memory between the two looks at them.
_MOST_KEPT = 5000


def calibrate_tiers(server: Server, exchange: Exchange, clients_score: bool) -> None:
    """Give `server` its rules, and its history their figures. The warnings go in the round's record."""
    history = server.state.history
    rules = server.propose_rules(exchange)
    if server.settings.privacy.adds_noise:  # any count of answers would spend the photos' budget
        server.keep_rules(_as_arrays(rules))
        for tier, rule in zip(history.tiers, rules, strict=True):
            tier.set_rule(rule.calibration, Evidence(np.zeros(SIZE, np.int64)))
        exchange.record.warnings.append(
            "The probabilities are uncalibrated: under privacy.epsilon, no photo is spent on fitting them. "
            "drod calibrate fits them to photos that need no such protection."
        )
        return

    def run(tier: int) -> Iterable[Labelled]:
        return held_out_outputs(server.scenario, partial(server.outputs, tier))

    is_small = len(server.scenario.scored_labels) <= _MOST_KEPT
    outputs_of = cache(lambda tier: list(run(tier))) if is_small else run

    def look(asked: Mapping[int, Rule]) -> Integers:
        if clients_score:
            return _ask_clients(server, exchange, asked)
        counts = np.zeros((len(rules), len(rules), 2, SIZE), np.int64)
        for tier, rule in asked.items():
            counts[0, tier] = count_halves(rule, outputs_of(tier))
        return counts

    first = look(dict(enumerate(rules)))
    aim = server.settings.model.sure_accuracy
    settled = settle(rules, _halves(first, range(len(rules))), lambda new: _halves(look(new), new), aim)
    shipped = _shipped_tiers(first)
    for index, (tier, used) in enumerate(zip(history.tiers, shipped, strict=True)):
        tier.set_rule(settled[used].rule.calibration, settled[used].evidence)
        tier.stand_in = None if used == index else used
    final = [settled[used].rule for used in shipped]
    server.keep_rules(_as_arrays(final))
    exchange.record.warnings += [
        *_shortfall_warnings(rules, first),
        *_stand_in_warnings(first, shipped),
        *fit_warnings(final),
        *_missing_mean_warnings(final, history.classes),
    ]


def count_evidence(client: Client, plan: Plan, request: EvidenceRequest, arrays: Arrays) -> Arrays:
    """A client's reply to `request`."""
    counts = np.zeros((len(plan.budgets), 2, SIZE), np.int64)
    for tier in request.tiers:
        own = under(str(tier), arrays)
        counts[tier] = count_halves(Rule.from_arrays(own), client.outputs(tier, len(plan.classes), own))
    return {"counts": counts}


def evidence_query(label: str, asked: Mapping[str, tuple[Question, Payload]], tiers: int) -> CountsQuery:
    """For replies whose `counts` [tiers, 2, SIZE] are two pieces of `Evidence` for each tier."""
    zeros = {"counts": np.zeros((tiers, 2, SIZE), np.int64)}

    def counts_fault(arrays: Arrays) -> str | None:
        if not is_like(arrays, zeros):
            return "has counts of the wrong shape"
        are_possible = all(Evidence(counts).is_possible() for counts in arrays["counts"].reshape(-1, SIZE))
        return None if are_possible else "has impossible counts"

    instructions = {name: Instruction(*own, zeros["counts"].nbytes) for name, own in asked.items()}
    return CountsQuery(label, instructions, zeros, counts_fault)


def held_out_outputs(scenario: Scenario, outputs_of: Callable[[Images], Outputs]) -> Iterator[Labelled]:
    labels = scenario.scored_labels
    done = 0
    for images in chunks(scenario.scored_images, np.arange(len(labels))):
        yield Labelled(outputs_of(images), labels[done : done + len(images)], digests(images))
        done += len(images)


def _ask_clients(server: Server, exchange: Exchange, rules: Mapping[int, Rule]) -> Integers:
    """[the clients' tier, the rule's tier, 2, SIZE]"""
    tiers = len(server.state.history.tiers)
    models = {
        tier: {**server.model_payload(tier, of_parent=False), **rule.to_arrays()}
        for tier, rule in rules.items()
    }
    by_tier = {}
    for own in range(max(rules) + 1):
        usable = tuple(tier for tier in rules if tier >= own)
        payload = {f"{tier}/{name}": array for tier in usable for name, array in models[tier].items()}
        by_tier[own] = (EvidenceRequest(tiers=usable), payload)
    asked = {name: by_tier[own] for name, own in exchange.tiers.items() if own in by_tier}
    counts = np.zeros((tiers, tiers, 2, SIZE), np.int64)
    for part in exchange.total(evidence_query("checking the answers", asked, tiers)):
        counts[part.tier] += part.reply["counts"]
    return counts


def _as_arrays(rules: Sequence[Rule]) -> Arrays:
    return {
        f"{tier}/{name}": own for tier, rule in enumerate(rules) for name, own in rule.to_arrays().items()
    }


def _halves(counts: Integers, tiers: Sequence[int] | Mapping[int, object]) -> dict[int, Halves]:
    total = counts.sum(axis=0)
    return {tier: (Evidence(total[tier, 0]), Evidence(total[tier, 1])) for tier in tiers}


def _on_images_of(counts: Integers, tier: int, used: int) -> Evidence:
    """How the tier `used` answers the images of the clients that can run `tier`."""
    return Evidence(counts[: tier + 1, used].sum(axis=(0, 1)))


def _shipped_tiers(counts: Integers) -> list[int]:
    """For each tier, itself, or the best smaller one if that is clearly better."""
    shipped: list[int] = []
    for tier in reversed(range(len(counts))):
        own = _on_images_of(counts, tier, tier)
        smaller = {used: _on_images_of(counts, tier, used) for used in shipped}
        better = [used for used, other in smaller.items() if is_clearly_worse(own, other)]
        shipped.insert(0, max(better, key=lambda used: smaller[used].hits, default=tier))
    return shipped


def _shortfall_warnings(proposed: Sequence[Rule], counts: Integers) -> list[str]:
    shares = (
        shortfall(rule, Evidence(counts[:, tier].sum(axis=(0, 1)))) for tier, rule in enumerate(proposed)
    )
    if not (
        misses := [f"{share:.1%} in tier {tier}" for tier, share in enumerate(shares) if share is not None]
    ):
        return []
    return [
        "The training images are easier than the held-out ones, as happens with photos of one session or "
        f"with unlike sites. Under their thresholds, sure answers miss their aim: {listing(misses)}. So the "
        "held-out images set those thresholds. If photos in the field differ again, use drod calibrate."
    ]


def _stand_in_warnings(counts: Integers, shipped: Sequence[int]) -> list[str]:
    return [
        f"Tier {tier} was right on {own.hits / own.images:.1%} of {own.images:,} held-out images, and the "
        f"smaller tier {used} on {other.hits / other.images:.1%}. So tier {used}'s model stands in for it, "
        "here and in the scores. A tier learns only from the clients that can run it."
        for tier, used in enumerate(shipped)
        if used != tier
        for own, other in [(_on_images_of(counts, tier, tier), _on_images_of(counts, tier, used))]
    ]


def _missing_mean_warnings(rules: Sequence[Rule], classes: Sequence[str]) -> list[str]:
    has_mean = {tier: rule.means.any(axis=0) for tier, rule in enumerate(rules) if rule.means is not None}
    anywhere = np.any(list(has_mean.values()), axis=0)
    return [
        f"No client that can run tier {tier} holds a photo of {listing(lacking)}. "
        "That tier cannot check such answers, and calls them unknown."
        for tier, own in has_mean.items()
        if rules[tier].checks and (lacking := list(compress(classes, anywhere & ~own)))
    ]
