"""Where a run's answers go wrong: between which classes, at which clients, and at which probabilities."""

from collections import Counter
from collections.abc import Sequence

from matplotlib.figure import Figure

from drod.results.document import UNDEFINED, Block, Chart, Entry, Table, number
from drod.results.figures import PAGE_INCHES
from drod.results.labels import interval_text, shortened, sure_figures_note
from drod.results.metrics import mean, percent, percent_interval
from drod.results.run_report.charts import name_tiers, tier_styles
from drod.results.run_report.tables import tier_label
from drod.results.schema import Probabilities, Results

_MOST_CONFUSIONS = 10
_MOST_CLIENTS = 50
_LONGEST_NAME = 80
# An accuracy over fewer images than this is too noisy to draw.
_FEWEST_DRAWN = 10


def accuracy(results: Results) -> list[Table]:
    """It comes first for a model that is meant for use, whose user cares little how the classes arrived."""
    if not results.config.calibrates:
        return []
    rows: list[list[Entry]] = [
        [
            tier_label(index, tier) + f", as tier {tier.stand_in}" * (tier.stand_in is not None),
            number(tier.accuracy_per_image),
            interval_text(tier.accuracy_interval),
            number(tier.accuracy_per_class),
            number(sum(tier.test_images), ","),
        ]
        for index, tier in enumerate(results.tiers)
    ]
    caption = (
        f"The percentage of the {results.scored_on} images that each tier gets right. The interval allows "
        "for their number, and not for photos that differ from them. Per class weighs all classes alike."
    )
    headers = ["Tier", "Per image ↑", "95% interval", "Per class ↑", "Images scored"]
    return [Table("accuracy", "Accuracy", caption, headers, [Block(rows)])]


def confusions(results: Results) -> list[Table]:
    by_tier = [{(one.label, one.taken_for): one.images for one in tier.confusions} for tier in results.tiers]
    total = sum(map(Counter, by_tier), Counter[tuple[str, str]]())
    if not total:
        return []
    images = dict(
        zip(
            results.classes,
            map(max, zip(*(tier.test_images for tier in results.tiers), strict=True)),
            strict=True,
        )
    )
    rows: list[list[Entry]] = [
        [
            *(shortened(name, _LONGEST_NAME) for name in pair),
            number(images[pair[0]], ","),
            *(number(counts.get(pair), ",") for counts in by_tier),
        ]
        for pair, _ in total.most_common(_MOST_CONFUSIONS)
    ]
    caption = (
        "How many of a class's images each tier took for another class, after the last task. "
        f"{UNDEFINED} marks a mistake that is not among the tier's commonest."
    )
    headers = ["Class", "Taken for", "Images scored", *_tier_headers(results)]
    return [Table("confusions", "Commonest confusions", caption, headers, [Block(rows)], text_columns=2)]


def by_client(results: Results) -> list[Table]:
    accuracies = {
        name: [
            percent(own.hits, own.images) if (own := tier.by_client.get(name)) else None
            for tier in results.tiers
        ]
        for name in sorted({name for tier in results.tiers for name in tier.by_client})
    }
    if not accuracies:
        return []
    tiers = results.config.fleet.roster if results.config.data.partition == "natural" else {}
    rows: list[list[Entry]] = [
        [
            shortened(name, _LONGEST_NAME),
            number(tiers.get(name), "d"),
            number(max(tier.by_client[name].images for tier in results.tiers if name in tier.by_client), ","),
            *map(number, accuracies[name]),
        ]
        for name in sorted(accuracies, key=lambda name: mean(accuracies[name]) or 0)[:_MOST_CLIENTS]
    ]
    caption = f"Accuracy (%) per image on each client's own {results.scored_on} images, weakest client first."
    if len(accuracies) > len(rows):
        caption += f" results.json has all {len(accuracies):,}."
    headers = ["Client", "Its tier", "Images scored", *_tier_headers(results)]
    return [Table("clients", "Accuracy by client", caption, headers, [Block(rows)])]


def client_spread(results: Results) -> list[Table]:
    if not (spread := results.clients) or len(spread.accuracies) < 2:
        return []
    how = {
        "all images": f"all the {results.scored_on} images, since the data is shared out evenly",
        "own images": f"its own {results.scored_on} images",
        "class mix": "each class, weighted by the class's share of its training images",
    }
    row = [
        number(len(spread.accuracies), ","),
        *map(number, (spread.mean, spread.sd, spread.lowest, spread.highest)),
    ]
    caption = f"Accuracy (%) per image of each client's own tier, on {how[spread.scored_on]}."
    headers = ["Clients", "Mean ↑", "sd ↓", "Lowest ↑", "Highest ↑"]
    return [Table("spread", "Spread over clients", caption, headers, [Block([row])], text_columns=0)]


def sureness(results: Results) -> list[Table | Chart]:
    tiers = [tier.probabilities for tier in results.tiers if tier.probabilities]
    return [_sure_table(results, tiers), _sure_chart(results, tiers)] if tiers else []


def _sure_table(results: Results, tiers: Sequence[Probabilities]) -> Table:
    rows: list[list[Entry]] = []
    for index, own in enumerate(tiers):
        sure = own.sure()
        rows.append(
            [
                tier_label(index, results.tiers[index]),
                number(own.images, ","),
                number(own.calibration_error, ".3f"),
                number(own.threshold, ".2f") if own.calibrated else "uncalibrated",
                number(percent(sure.images, own.images_from[0]) if own.calibrated else None),
                number(percent(sure.hits, sure.images)),
                interval_text(percent_interval(sure.hits, sure.images)),
                number(None if own.likeness is None else percent(own.unknown, own.images_from[0])),
            ]
        )
    return Table(
        "sure",
        "Sure answers",
        "An answer is sure if its probability reaches the threshold, and the image is like its class. "
        f"{100 * _aim(results, tiers):g}% of sure answers should be right. "
        f"{sure_figures_note(tiers, results.scored_on)} The calibration error is the mean gap between "
        "probability and accuracy. Unknown counts the images of known classes that were called unknown. A "
        "look-alike of a known class can still get a sure answer.",
        [
            "Tier",
            "Images fitted",
            "Calibration error ↓",
            "Threshold",
            "Sure (%)",
            "Right when sure (%)",
            "95% interval",
            "Unknown (%)",
        ],
        [Block(rows)],
    )


def _aim(results: Results, tiers: Sequence[Probabilities]) -> float:
    return tiers[0].aim if tiers[0].fitted_on == "field" else results.config.model.sure_accuracy


def _sure_chart(results: Results, tiers: Sequence[Probabilities]) -> Chart:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.axhline(100 * _aim(results, tiers), color="#808080", linewidth=0.8, linestyle="--")
        for own, style in zip(tiers, tier_styles(results), strict=True):
            total, sure = max(1, own.images_from[0]), own.sure()
            points = zip(own.images_from, own.hits_from, strict=True)
            drawn = [
                (100 - 100 * n / total, 100 * hits / n)
                for n, hits in points
                if n >= min(total, _FEWEST_DRAWN)
            ]
            axes.plot([x for x, _ in drawn], [y for _, y in drawn], color=style["color"], clip_on=False)
            mark = (
                ([100 - 100 * sure.images / total], [100 * sure.hits / sure.images])
                if sure.images
                else ([], [])
            )
            axes.plot(*mark, markersize=7, markeredgecolor="white", clip_on=False, zorder=3, **style)
        axes.set(xlabel="Least sure images left out (%)", ylabel="Accuracy on the rest (%)", xlim=(0, 100))
        axes.set_ylim(top=100)
        name_tiers(figure, results)

    caption = "A mark is a tier's threshold, and the dashed line the accuracy that it aims at."
    return Chart("unsure", "Leaving out unsure images", caption, (PAGE_INCHES - 1.1, 3.0), draw)


def _tier_headers(results: Results) -> list[str]:
    return [f"Tier {index}" for index in range(len(results.tiers))]
