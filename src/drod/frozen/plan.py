"""What each tier of frozen encoders costs, and the refusal of tiers that cost too much."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from rich.filesize import decimal

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.extras import require_extra
from drod._utils.files import as_path
from drod._utils.machine import median_milliseconds, require_memory
from drod.answers.rule import RULE_BYTES
from drod.frozen import encoders as encoder_files
from drod.frozen.features import Encoder, Extractor, tier_widths
from drod.frozen.model import read_model
from drod.frozen.sums import reply_bytes
from drod.results.schema import TierPlan
from drod.runs import MODEL_FILE
from drod.settings import Settings
from drod.settings.limits import parse_limit

MAX_CLASSES = 4000
MAX_FEATURES = 8192

_LIBRARY_BYTES = 160 * 10**6  # Python, NumPy, ONNX Runtime and Flower
_SIMULATION_BYTES = 11 * 10**8  # as measured with the default encoders and up to 1,000 classes
_ENCODER_COPIES = 2.5  # as an encoder arrives and runs
_REPLY_COPIES = 5  # as sums are added and sent


def plan_tiers(settings: Settings, classes: int, display: Display, latency: bool) -> tuple[TierPlan, ...]:
    """A tier's costs are known if its encoder and all smaller ones are files, or are in the cache."""
    require_extra("onnx", "Preparing a frozen encoder")
    known: Sequence[Encoder]
    if settings.data.extends:
        earlier = read_model(as_path(settings.data.extends) / MODEL_FILE)
        known = earlier.encoders
        folder = earlier.folder
    else:
        known = _encoders_at_hand(settings, display)
        folder = encoder_files.cache_folder()
    check_size(classes, known)
    require_within_limits(settings, known, classes)
    plans = list(describe_tiers(settings, known, classes))
    if latency:
        extractor = Extractor(known, folder, threads=1)
        size = settings.data.image_size
        image = np.full((1, 3, size, size), 0.5, np.float32)
        for tier, width in enumerate(tier_widths(known), len(plans) - len(known)):
            milliseconds = median_milliseconds(partial(extractor.uncached, width, image))
            plans[tier] = plans[tier].model_copy(update={"latency_ms": milliseconds})
    return tuple(plans)


def simulation_bytes(settings: Settings, cores: int) -> int:
    return _SIMULATION_BYTES


def describe_tiers(settings: Settings, known: Sequence[Encoder], classes: int) -> tuple[TierPlan, ...]:
    """`known` has the encoders of the smallest tiers, or of all. The other tiers' costs are left open."""
    names = settings.model.encoders
    costs: list[dict[str, object]] = [{"params": None, "macs": None}] * (len(names) - len(known))
    macs = []
    for tier, width in enumerate(tier_widths(known)):
        encoders = known[tier:]
        head = (width + 1) * classes
        files = sum(encoder.file_bytes for encoder in encoders)
        macs.append(sum(encoder.macs for encoder in encoders) + width * classes)
        costs.append(
            {
                "budget": float(f"{macs[-1] / macs[0]:.3g}") if len(known) == len(names) else None,
                "params": sum(encoder.params for encoder in encoders) + head,
                "macs": macs[-1],
                # Joining the graphs lengthens the names in them.
                "file_bytes": round(1.01 * files) + 4 * head + (width + 64) * classes + RULE_BYTES,
                "bytes_per_round": reply_bytes(classes, width),
                "process_bytes": process_bytes(classes, encoders),
                "features": width,
                "licence": encoders[0].licence or None,
            }
        )
    unsliced = {"stream": (), "hidden": (), "exits": (), "shortcut_ratio": 1, "branch_ratio": 1}
    no_target = {"budget": None, "target_params": None, "target_macs": None, "matched": True}
    return tuple(
        TierPlan.model_validate(unsliced | no_target | own | {"encoder": name, "clients": clients})
        for name, clients, own in zip(names, settings.fleet.counts(), costs, strict=True)
    )


def process_bytes(classes: int, encoders: Sequence[Encoder]) -> int:
    """The peak of the whole process of a client that runs `encoders`. `benchmarks/memory.py` checks it."""
    files = sum(encoder.file_bytes for encoder in encoders)
    reply = reply_bytes(classes, tier_widths(encoders)[0])
    return round(_LIBRARY_BYTES + _ENCODER_COPIES * files + _REPLY_COPIES * reply)


def check_size(classes: int, encoders: Sequence[Encoder]) -> None:
    widths = tier_widths(encoders)
    if classes > MAX_CLASSES:
        raise DrodError(f"There are {classes:,} classes, and frozen encoders take up to {MAX_CLASSES:,}.")
    if widths and widths[0] > MAX_FEATURES:
        raise DrodError(
            f"The encoders give {widths[0]:,} features together, over the limit of {MAX_FEATURES:,}. "
            "Choose fewer or narrower ones in model.encoders."
        )
    # The totals, a reply and their sum; and each tier's square matrix, with room to factor one.
    squares = [8 * (classes + width) ** 2 for width in widths]
    require_memory(
        2 * sum(reply_bytes(classes, width) for width in widths)
        + 2 * sum(squares)
        + 2 * max(squares, default=0),
        f"Solving heads for {classes:,} classes",
        "Choose fewer or narrower encoders.",
    )


def require_within_limits(settings: Settings, known: Sequence[Encoder], classes: int) -> None:
    """Encoders cannot be cut to size, so a tier that is over its limit in `fleet.limits` is refused."""
    texts = settings.fleet.limits
    for index, tier in enumerate(range(len(texts) - len(known), len(texts)) if texts else ()):
        limit = parse_limit(texts[tier])
        needed = process_bytes(classes, known[index:])
        if limit.unit == "memory" and needed > limit.amount:
            raise DrodError(
                f"A client of tier {tier} needs about {decimal(needed)}, and fleet.limits allows "
                f"{texts[tier]}. Raise that limit, or choose smaller encoders in model.encoders."
            )


def _encoders_at_hand(settings: Settings, display: Display) -> list[Encoder]:
    """Those of the smallest tiers, up to the first that would have to be downloaded."""
    names = settings.model.encoders
    at_hand = {
        name: encoder_files.prepare(name, settings.data.image_size, display)
        for name in filter(encoder_files.is_at_hand, names)
    }
    first = max((tier + 1 for tier, name in enumerate(names) if name not in at_hand), default=0)
    if first:
        display.note(
            f"Not downloaded yet: {listing(name for name in names if name not in at_hand)}. "
            "The costs of the tiers that run them are unknown until a run has fetched them, "
            "which needs drod's extra timm."
        )
    return [at_hand[name] for name in names[first:]]
