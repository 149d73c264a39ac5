import json

import pytest

from docs.rebuild.leads import CONFIRMED, NOT_CONFIRMED, UNDECIDED, Lead, margin_of_one_seed, verdict
from docs.rebuild.runs import PLUS, ROOT, WIDTH, folders, seeds_of
from docs.rebuild.verdicts import all_lead, every_seed
from drod import load_settings, read_results
from drod.reports.relevance import shared_by_seeds

AHEAD, BEHIND = Lead(2.0, margin=1.0, won=3, seeds=3), Lead(-2.0, margin=1.0, won=0, seeds=3)
UNCLEAR = Lead(0.5, margin=1.7, won=1, seeds=1)


def test_a_stored_run_is_two_files_that_agree_and_name_no_machine():
    for folder in folders():
        run = read_results(folder)
        assert sorted(file.name for file in folder.iterdir()) == ["config.toml", "results.json"], folder
        assert load_settings(folder / "config.toml") == run.config, folder
        assert (run.scored_on, run.config.data.source.split("/")[0]) == ("test", "data"), folder
        assert '"/' not in (folder / "results.json").read_text(encoding="utf-8"), folder


def test_stored_runs_share_their_data_and_none_hides_another():
    runs = [read_results(folder) for folder in folders()]
    cells = {(json.dumps(shared_by_seeds(run.config)), run.config.seed) for run in runs}
    assert len(cells) == len(runs) > 0
    datasets = {(run.config.data.source, run.config.data.image_size, run.data_fingerprint) for run in runs}
    assert len(datasets) == len({dataset[:2] for dataset in datasets})


def test_runs_are_found_by_all_of_their_settings():
    assert seeds_of(WIDTH | PLUS) == {0: read_results(ROOT / "results" / "laptop" / "width-plus-seed0")}
    assert seeds_of(WIDTH | PLUS | {"train.lr": 0.2}) == {}


def test_the_margin_ignores_what_a_seed_does_to_all_arms():
    # The differences are (1, 0, −1), (−1, 0, 1) and (−2, 0, 2) about their means, with variances 1, 1 and 4.
    arms = [{0: 10, 1: 20, 2: 30}, {0: 4, 1: 15, 2: 26}, {0: 1, 1: 10, 2: 19}]
    assert margin_of_one_seed(arms) == pytest.approx(2.776 * 2**0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("leads", "expected"),
    [
        ([AHEAD, AHEAD], CONFIRMED),
        ([AHEAD, UNCLEAR], UNDECIDED),
        ([AHEAD, None], UNDECIDED),
        ([AHEAD, None, BEHIND], NOT_CONFIRMED),
    ],
)
def test_a_claim_needs_every_lead_and_falls_with_one_loss(leads, expected):
    assert verdict(leads) == expected


def test_a_finding_counts_each_kind_of_lead():
    assert all_lead([AHEAD, AHEAD, UNCLEAR, BEHIND, None]) == (
        NOT_CONFIRMED,
        "Leads of −2.0 to +2.0: 2 ahead, 1 unclear, 1 behind, 1 not run",
    )


@pytest.mark.parametrize(
    ("leads", "expected"),
    [
        ([AHEAD, AHEAD], CONFIRMED),
        ([AHEAD, UNCLEAR], UNDECIDED),
        ([Lead(2, 1, won=2, seeds=3)], NOT_CONFIRMED),
    ],
)
def test_every_seed_means_all_three(leads, expected):
    assert every_seed(leads)[0] == expected
