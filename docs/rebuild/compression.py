"""The table of `fleet.compression`."""

from docs.rebuild.markdown import spread, table
from docs.rebuild.runs import DROD, FLEET_AND_TIERS, seeds_of
from drod import Results


def compression() -> str:
    """Both rows have the same seeds."""
    compressed = seeds_of({"fleet.compression": True})
    exact = {seed: seeds_of(DROD)[seed] for seed in compressed}
    rows = (
        [
            title,
            spread(runs, _megabytes).partition(" ±")[0],
            *(spread(runs, s) for s in FLEET_AND_TIERS.values()),
        ]
        for title, runs in (("false", exact), ("true", compressed))
    )
    seeds = ", ".join(map(str, compressed)) or "none"
    return table([f"`fleet.compression` (seeds: {seeds})", "MB, both ways", *FLEET_AND_TIERS], rows)


def _megabytes(run: Results) -> float:
    return sum(tier.bytes_sent + tier.bytes_received for tier in run.tiers) / 1e6


TABLES = (compression,)
