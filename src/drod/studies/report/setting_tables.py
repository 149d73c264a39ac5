"""Tables of a few arms at each value of one setting, such as the continual method."""

import re
from collections import Counter
from collections.abc import Sequence

from drod.results.document import Block, Entry, Quantity, Table
from drod.results.labels import phrase, value_text
from drod.studies.report.conditions import Condition, Study, describe, only, varying, without
from drod.studies.report.seed_statistics import (
    NOT_RUN,
    lead_entries,
    paired_lead,
    spread_and_count,
    with_best,
)
from drod.studies.report.series import grouped, json_key
from drod.studies.report.tables import mean_class_il, missing_seeds_note, scored_on

MOST_ARMS_ACROSS = 5

_TITLES = {
    "continual.method": "Continual method",
    "continual.buffer": "Replay buffer",
    "method.match": "Matched cost",
    "fleet.budgets": "Budgets",
}


def by_setting(study: Study) -> list[Table]:
    tables = [_table_by(study, key) for key in varying(condition.keys for condition in study.conditions)]
    return [table for table in tables if table]


def _table_by(study: Study, key: str) -> Table | None:
    families = _families([condition for condition in study.conditions if key in condition.keys], key)
    seen = [Counter(arm.label for condition in family for arm in condition.arms) for family in families]
    labels = _seen_at_least(2, seen)
    if len(labels) > MOST_ARMS_ACROSS:  # keep to those that were run at the most values
        labels = _seen_at_least(max(max(counts.values()) for counts in seen), seen)
    if not 0 < len(labels) <= MOST_ARMS_ACROSS:
        return None  # the table of results serves better for many arms
    references = {one.reference.label if one.reference else "" for family in families for one in family}
    leading = [label for label in labels if label in references]
    leader = leading[0] if leading and len(labels) > 1 else None

    title = _TITLES.get(key, key)
    headers = [title, *labels]
    caption = f"Class-IL accuracy (%) of the fleet, mean ± sd over seeds.{scored_on(study)}"
    if leader:
        headers += ["Lead", "95% interval", "Seeds won"]
        caption += f" The lead is that of {leader} over the best other arm in its row, paired by seed."
    blocks = [
        Block([_row(one, key, labels, leader) for one in family], describe(without(family[0].keys, key)))
        for family in families
        if any(arm.label in labels for condition in family for arm in condition.arms)
    ]
    caption += missing_seeds_note(arm for arm in study.arms if arm.label in labels)
    name = "by-" + re.sub(r"[^a-z0-9]+", "-", key.lower())[:80]
    return Table(name, f"By {title.lower() if key in _TITLES else key}", caption, headers, blocks)


def _seen_at_least(times: int, seen: Sequence[Counter[str]]) -> list[str]:
    return list(dict.fromkeys(label for counts in seen for label, count in counts.items() if count >= times))


def _families(conditions: Sequence[Condition], key: str) -> list[list[Condition]]:
    """Sets of conditions that differ in `key` alone.

    A condition that ignores a setting, as EWC does the buffer, joins the largest set that it fits.
    """
    families = grouped(conditions, lambda condition: json_key(without(condition.keys, key)))
    for family in sorted(families, key=lambda family: len(family[0].keys)):
        rest = without(family[0].keys, key)
        values = [condition.keys[key] for condition in family]
        hosts = [
            host
            for host in families
            if len(host[0].keys) > len(family[0].keys)
            and only(host[0].keys, rest) == rest
            and not any(condition.keys[key] in values for condition in host)
        ]
        if hosts:
            max(hosts, key=len).extend(family)
            families.remove(family)
    return [family for family in families if len(family) > 1]


def _row(condition: Condition, key: str, labels: Sequence[str], leader: str | None) -> list[Entry]:
    arms = {arm.label: arm for arm in condition.arms if arm.label in labels}
    entries = dict.fromkeys(labels, NOT_RUN)
    entries |= {label: spread_and_count(arm.series, arm.series.class_il()) for label, arm in arms.items()}
    row: list[Entry] = [_value(key, condition.keys[key]), *with_best(list(entries.values()))]
    if leader is None:
        return row
    rivals = [arm for label, arm in arms.items() if label != leader]
    if leader not in arms or not rivals:
        return [*row, NOT_RUN, NOT_RUN, NOT_RUN]
    rival = max(rivals, key=mean_class_il)
    return row + lead_entries(paired_lead(arms[leader].series.class_il(), rival.series.class_il()))


def _value(key: str, value: object) -> Entry:
    if type(value) is int:
        return Quantity(f"{value:,}", {"": value})
    return phrase(key, value) if key in ("continual.method", "method.match") else value_text(value)
