import json

import pytest
from months import TINY, train
from recorder import Recorder

import drod
from drod._utils.errors import DrodError
from drod.api import resolve_settings
from drod.settings.limits import parse_limit

WIDTH = {"method.geometry": "width"}


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("2 MB", 2e6, "bytes"),
        ("1.5MiB", 1_572_864, "bytes"),
        ("30M macs", 3e7, "multiply-adds"),
        ("1 GMAC", 1e9, "multiply-adds"),
        ("500k params", 5e5, "parameters"),
        ("0.25", 0.25, "ratio"),
    ],
)
def test_limits_are_read(text, amount, unit):
    assert parse_limit(text) == (amount, unit)


def test_each_tier_comes_just_under_its_limit():
    limits = {"fleet.limits": [1, "10MB", "40M macs", "100k params"], "fleet.clients": [1, 1, 1, 1]}
    whole, by_size, by_work, by_count = drod.plan("paper", overrides=limits | WIDTH)
    assert whole.params == 11_220_132
    assert 0.9 < by_size.file_bytes / 10e6 <= 1
    assert 0.9 < by_work.macs / 40e6 <= 1
    assert 0.9 < by_count.params / 100e3 <= 1


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        (["1GB", "500MB", "1MB"], "whole network is within both"),
        (["1MB", "2MB", "100kB"], "from the largest down"),
        (["2MB", "1MB", "1kB"], "No tier is as small as 1kB"),
        (["2MB", "1MB", "30M"], "cannot take '30M'"),
        (["2MB", "1MB"], "fleet.limits has 2 tiers"),
    ],
)
def test_limits_that_cannot_be_met(limits, cause):
    with pytest.raises(DrodError, match=cause):
        drod.plan("demo", overrides={"fleet.limits": limits} | WIDTH)


def test_a_run_has_the_planned_tiers_and_traffic(colours, tmp_path):
    settings = {
        "fleet.limits": ["150kB", "5k params"],
        "method.scheme": "fedavg",
        "continual.method": "finetune",
    }
    planned = drod.plan("demo", data=colours, overrides=TINY | settings, latency=True)
    results = train(colours, tmp_path, settings)
    assert [tier.params for tier in results.tiers] == [tier.params for tier in planned]
    assert all(tier.latency_ms > 0 for tier in planned)
    first = json.loads((tmp_path / "rounds.jsonl").read_text().splitlines()[0])
    assert first["bytes_sent"] + first["bytes_received"] == sum(tier.bytes_per_round for tier in planned)
    assert drod.run(tmp_path / "config.toml", out=tmp_path) == results


def test_data_without_a_config_gets_choices_that_the_user_can_overrule(colours):
    display = Recorder()
    settings = resolve_settings(None, str(colours), {"train": {"rounds": 2}}, display)
    assert (settings.method.recipe, settings.train.rounds, settings.data.tasks) == ("plus", 2, 3)
    assert "data.tasks = 3" in display.notes[0]
    assert "train.rounds" not in display.notes[0]


def test_choosing_for_named_data_and_weights_downloads_nothing():
    laptop = drod.load_settings("laptop", {"continual.buffer_cap": 10_000, "model.calibrate": True})
    assert resolve_settings(None, "cifar100", {"method.recipe": "paper"}, Recorder()) == laptop
    settings = resolve_settings(None, "cifar10", {"model.pretrained": "timm/resnet50.a1_in1k"}, Recorder())
    assert (settings.model.backbone, settings.model.width, settings.model.stem) == (
        "resnet50",
        64,
        "imagenet",
    )
    assert (settings.method.recipe, settings.train.lr, settings.data.tasks) == ("plus", 0.025, 5)
