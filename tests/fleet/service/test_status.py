"""The command, the page and the metrics, and the stored formats behind them."""

import html
import json
import re
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families

from drod import fleet
from drod.fleet.api import _status_address
from drod.fleet.folders.address import free_address
from drod.fleet.service.metrics import status_metrics
from drod.fleet.service.record import ServiceFolder
from drod.fleet.service.tables import status_tables
from drod.fleet.service.web import status_page

ROOT = Path(__file__).parents[3]
CLASSES = ["ant", "bee", "cat", "dog"]
ODD = '<script>document.title="x"</script>$"\\'


@pytest.fixture
def busy(make_fleet):
    """Two versions in service, a refused one, and a device that never came."""
    made = make_fleet("frozen", {"fleet.roster": {"hall": 0, ODD: 1}})
    fleet.add(made.server.path, "yard", tier=1)
    made.photos_of = lambda name, own=made.photos_of: own("hall" if name == "hall" else "odd")
    made.switch_on(ODD)
    for labels, count in ((CLASSES, 25), (CLASSES, 3)):
        for name in ("hall", ODD):
            made.drop(name, CLASSES, count, labels)
        made.settle()
    made.drop("hall", CLASSES, 100, CLASSES[::-1])
    made.settle()
    fleet.retry(made.out, 5)
    made.settle()
    return made


@contextmanager
def served(made):
    with status_page(ServiceFolder(made.out), address := free_address(), tiny.Notes()):
        yield f"http://{address}"


def test_the_command_the_page_and_the_metrics_agree(busy, command):
    code, text, _ = command("fleet", "status", busy.root / "fleet", "--json")
    status = json.loads(text)
    assert (code, status["version"], status["is_running"]) == (0, 2, True)
    assert [(one["version"], one["learnt"], one["set_aside"]) for one in status["devices"]] == [
        (2, 112, 400),
        (2, 112, 0),
        (None, 0, 0),
    ]
    reason, accuracy = status["versions"]["3"]["reason"], status["versions"]["2"]["tiers"][1]["by_site"][ODD]
    text = command("fleet", "status", busy.out)[1]
    assert all(part in text for part in ("Version 2 is in service", reason, f"{accuracy:.1f}", "never"))

    with served(busy) as url, httpx.Client(base_url=url, trust_env=False, timeout=600) as web:
        assert web.get("/status.json").json()["versions"] == status["versions"]
        page = web.get("/").text
        metrics = web.get("/metrics").text
        assert (web.post("/").status_code, web.get("/service.json").status_code) == (501, 404)
    assert "<script" not in page
    assert all(part in html.unescape(page) for part in (ODD, reason))
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    assert samples["drod_site_accuracy_ratio", ODD, "1"] == pytest.approx(accuracy / 100)
    assert samples[("drod_version",)] == samples["drod_device_version", ODD] == 2
    assert samples["drod_versions", "refused"] == samples["drod_gate_verdict", "refused", "0"] == 1

    assert samples[("drod_version_timestamp_seconds",)] == fleet.status(busy.out).versions[2].time.timestamp()
    assert all(part in html.unescape(page) for part in ("ant, bee, cat, dog", "review/batch-5.txt"))
    discard = status["next_steps"][-1]["command"]
    assert discard in text
    assert discard in html.unescape(page)
    assert command(*shlex.split(discard)[1:])[0] == 0
    assert "Version 1 is in service" in command("fleet", "rollback", busy.server.path)[1]
    busy.close()
    assert "The server is not running" in command("fleet", "status", busy.out)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "."], "No server has run with --watch"),
        (["server", ".", "--margin", "1"], "--margin needs --watch"),
        (["server", ".", "--watch", "--margin", "-1"], "from 0 to 100"),
        (["server", ".", "--watch", "--max-wait", "nan"], "--max-wait is in seconds"),
        (["server", ".", "--watch", "--keep", "0"], "--keep is a number"),
        (["server", ".", "--watch", "--status", "here"], "not an address"),
    ],
)
def test_mistakes_are_named(command, arguments, message):
    code, _, errors = command("fleet", *arguments)
    assert (code, message in errors) == (2, True)


def test_the_alerts_use_only_metrics_that_are_served_and_promtool_accepts_them(busy):
    rules = ROOT / "examples" / "prometheus" / "alerts.yml"
    metrics = status_metrics(fleet.status(busy.out))
    served = {family.name for family in text_string_to_metric_families(metrics.decode())}
    assert set(re.findall(r"drod_\w+", rules.read_text())) <= served
    if not shutil.which("promtool"):
        pytest.skip("this needs promtool on PATH")
    for arguments in (["rules", rules], ["metrics"]):
        checked = subprocess.run(
            ["promtool", "check", *arguments], input=metrics, capture_output=True, check=False
        )
        assert checked.returncode == 0, checked.stderr


def test_a_device_that_is_away_is_flagged_and_versions_are_compared_on_the_same_images(frozen, monkeypatch):
    monkeypatch.setattr("drod.fleet.service.advice._SECONDS_AWAY", -1)
    frozen.drop("hall", CLASSES, 50)
    frozen.settle()
    frozen.switch_off("shed")
    fleet.rollback(frozen.out)
    fleet.retry(frozen.out, 4, force=True)
    status = frozen.settle()
    assert status.warnings == ["shed is away.", "shed still holds version 2, which was withdrawn."]
    tables = {table.title: table.rows for table in status_tables(status)}
    assert tables["Accuracy by tier"][0][0] == "3, without shed"
    images = sum(status.batches[number].held_out for number in (1, 2))
    assert tables["Versions on the same images"][1][:4] == ["3", "1", "1", str(images)]


def test_a_port_alone_is_on_loopback():
    assert [_status_address(text).host for text in ("80", ":80", "[::1]:80")] == ["127.0.0.1"] * 2 + ["::1"]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1100, 360])
def test_the_page_in_a_browser(busy, tmp_path, width):
    """A frame gives the page its width, which Chromium's window cannot go down to."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("this needs chromium on PATH")
    probe = """const page = frame.contentDocument, root = page.documentElement;
        document.body.dataset.found = JSON.stringify({
            title: page.title, text: page.body.innerText,
            overflow: [root, ...page.querySelectorAll(".scroll")].some(e => e.scrollWidth > e.clientWidth),
            charts: [...page.images].map(image => image.naturalWidth > 0 && image.width > 280)})"""

    def browse(url):
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        arguments = [
            chromium,
            "--headless",
            "--no-sandbox",
            f"--user-data-dir={tmp_path / 'profile'}",
            *offline,
        ]
        arguments += [
            f"--window-size={width},2400",
            f"--screenshot={tmp_path / 'page.png'}",
            "--dump-dom",
            url,
        ]
        return subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=600).stdout

    with served(busy) as url:
        page = browse(url)
    (tmp_path / "frame.html").write_text(
        f'<meta charset="utf-8"><body style="margin: 0"><iframe id="frame" srcdoc="{html.escape(page)}" '
        f'onload="{html.escape(probe)}" style="border: 0; width: {width}px; height: 2400px"></iframe>',
        "utf-8",
    )
    dom = browse((tmp_path / "frame.html").as_uri())
    found = json.loads(html.unescape(re.search('data-found="([^"]*)"', dom)[1]))
    assert (found["title"], found["overflow"], found["charts"]) == (
        "Version 2 is in service",
        False,
        [True, True],
    )
    assert ODD in found["text"]


@pytest.mark.parametrize("side", ["server", "client"])
def test_systemd_accepts_the_unit_and_drod_its_command(side, command):
    unit = ROOT / "examples" / "systemd" / f"drod-{side}.service"
    arguments = re.search("^ExecStart=/usr/bin/env drod (.*)", unit.read_text(), re.MULTILINE)[1].split()
    arguments[2] = ROOT / "no-such-folder"
    assert f"{side} folder" in command(*arguments)[2].replace("'s", "")
    if not shutil.which("systemd-analyze"):
        pytest.skip("this needs systemd-analyze on PATH")
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    assert (checked.returncode, unit.name in checked.stderr) == (0, False), checked.stderr
