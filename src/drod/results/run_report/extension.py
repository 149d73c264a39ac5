"""What extending a run did to the classes that it knew, and how the new ones fare."""

from drod._utils.errors import listing
from drod.results.document import Block, Entry, Table, number
from drod.results.run_report.tables import tier_label
from drod.results.schema import Results


def old_and_new(results: Results) -> list[Table]:
    if not (extension := results.extension):
        return []
    rows: list[list[Entry]] = [
        [tier_label(index, tier), *map(number, (scores.old_before, scores.old, scores.new))]
        for index, (tier, scores) in enumerate(zip(results.tiers, extension.tiers, strict=True))
    ]
    caption = (
        f"This run extends {results.config.data.extends}, from task {extension.old_tasks + 1} on. "
        f"New classes: {listing(results.classes[extension.old_classes :]) or 'none'}. "
        "Accuracy (%) per image, choosing among all the classes known at the time."
    )
    headers = ["Tier", "Old classes before", "Old classes now", "New classes"]
    return [Table("extension", "Old and new classes", caption, headers, [Block(rows)])]
