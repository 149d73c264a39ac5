"""What `init`, `add` and `revoke` write, and the mistakes that are told before anything starts."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from fleet.sites import IN_CLEAR
from typer.testing import CliRunner

import drod
from drod import fleet
from drod.cli import build_app
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address
from drod.fleet.folders.reading import ClientFolder, ServerFolder
from drod.fleet.server_app.record import read_record
from drod.trained.local import ClientState
from drod.trained.state_store import START, Position, StateStore

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def folders(tmp_path):
    clients = {"hall": 0, "shed": 2}
    return fleet.init(
        tmp_path / "fleet", "demo", address="Fleet.example.org:443", clients=clients, overrides=IN_CLEAR
    )


def test_each_secret_is_in_one_folder_that_only_its_owner_can_read(folders, tmp_path):
    everything = [tmp_path / "fleet", *(tmp_path / "fleet").rglob("*")]
    assert not [path for path in everything if path.stat().st_mode & 0o077]
    secrets = {
        path: path.read_text() for path in everything if path.is_file() and "PRIVATE" in path.read_text()
    }
    assert {path.parent.name for path in secrets} == {"server", "hall", "shed"}
    assert len(set(secrets.values())) == len(secrets) == 3
    assert "hall" not in "".join(path.read_text() for path in folders["shed"].glob("*.toml"))
    assert ServerFolder.find(tmp_path / "fleet").fleet_file().roster == {"hall": 0, "shed": 2}


@pytest.mark.parametrize(("overrides", "is_secure"), [({}, True), (IN_CLEAR, False)])
def test_secure_aggregation_is_on_unless_it_is_turned_off(tmp_path, overrides, is_secure):
    folders = fleet.init(tmp_path / "f", "demo", clients=dict.fromkeys("abc", 1), overrides=overrides)
    for folder in (ServerFolder.find(tmp_path / "f"), ClientFolder.find(folders["a"])):
        assert folder.settings({}).privacy.secure_aggregation == is_secure


def test_a_clients_name_stays_text(tmp_path):
    names = ["../../up", 'a = "b" [c]', "--help", "$(x)", "küche.1", "küche 1"]
    result = CliRunner().invoke(
        build_app(), ["fleet", "init", str(tmp_path / "f"), "demo", *(f"--client={n}=1" for n in names)]
    )
    assert result.exit_code == 0, result.output
    assert len(list((tmp_path / "f" / "clients").iterdir())) == len(names)
    assert list(ServerFolder.find(tmp_path / "f").fleet_file().clients) == sorted(names)
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_clients_are_added_and_revoked(folders, tmp_path):
    server = ServerFolder.find(tmp_path / "fleet")
    attic = ClientFolder.find(fleet.add(server.path, "attic", tier=1))
    assert (attic.path, attic.address()) == (
        tmp_path / "fleet" / "clients" / "attic",
        ("fleet.example.org", 443),
    )
    assert attic.settings({}) == ClientFolder.find(folders["hall"]).settings({})
    fleet.revoke(server.path, "hall")
    assert server.fleet_file().roster == {"shed": 2, "attic": 1}
    enrolled = keys.read_public_key(server.fleet_file().clients["attic"].key)
    assert enrolled == keys.read_private_key(attic.key()).public_key()


def test_files_that_were_saved_on_windows_read_the_same(folders, tmp_path):
    server = ServerFolder.find(tmp_path / "fleet")

    def read():
        return server.fleet_file(), server.settings({}), server.authority()

    before = read()
    for path in server.path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read() == before


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (lambda root: fleet.init(root, "demo"), "exists already"),
        (lambda root: fleet.init(root / "new"), "Name the preset frozen"),
        (lambda root: fleet.init(root / "new", "demo", clients={"a": 0}), "(?s)tier 0 has 1.*server sees"),
        (lambda root: fleet.init(root / "new", "demo", overrides={"fleet.compression": True}), "server sees"),
        (lambda root: fleet.init(root / "new", "demo", address="https://host"), "Give HOST:PORT"),
        (lambda root: fleet.init(root / "new", "demo", address="192.0.2.300:9443"), "Give HOST:PORT"),
        (lambda root: fleet.init(root / "new", "demo", address="[1:::2]:9443"), "Give HOST:PORT"),
        (lambda root: fleet.local(out=root.parent), "is not a local fleet's"),
        (lambda root: fleet.init(root / "new", "demo", address="0.0.0.0:9443"), "No client can reach"),
        (lambda root: fleet.init(root / "new", "demo", clients={"a": 3}), "tiers are 0 to 2"),
        (lambda root: fleet.init(root / "new", "demo", clients={"a": 0, "A": 0}), "only in letter case"),
        (lambda root: fleet.init(root / "new", "demo", clients={"a\x1b[2J": 0}), "cannot name a client"),
        (
            lambda root: fleet.init(root / "new", "demo", overrides={"fleet.clients": [1, 0, 1000]}),
            "1,000 clients",
        ),
        (lambda root: fleet.add(root, "hall", tier=0), "revoke it first"),
        (lambda root: fleet.add(root, "new", tier=3), "tiers are 0 to 2"),
        (lambda root: fleet.add(root, "new", tier=0, out=root / "clients" / "hall"), "exists already"),
        (lambda root: fleet.revoke(root, "hal"), "Did you mean hall"),
        (lambda root: fleet.server(root / "clients" / "hall"), "not a fleet's server folder"),
        (lambda root: fleet.server(root, quorum=2), "share of the clients"),
        (lambda root: fleet.server(root, deadline=float("nan")), "must be above 0"),
        (lambda root: fleet.server(root, extend=root), "needs --out"),
        (lambda root: fleet.server(root, overrides={"fleet.roster.x": 0}), "Use drod fleet add"),
        (lambda root: fleet.client(root / "server", data="digits"), "not a client's folder"),
        (lambda root: fleet.client(root / "clients" / "hall", data=root / "typo"), "typo"),
    ],
)
def test_a_mistake_is_told_and_changes_nothing(folders, tmp_path, mistake, told):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}

    before = contents()
    with pytest.raises(drod.DrodError, match=told):
        mistake(tmp_path / "fleet")
    assert contents() == before


def test_a_proxy_that_cannot_be_used_is_named(folders, monkeypatch):
    monkeypatch.setenv("all_proxy", "socks4://127.0.0.1:1")
    with pytest.raises(drod.DrodError, match="ALL_PROXY"):
        FlowerNode(ClientFolder.find(folders["hall"]), drod.Display())


def test_another_flower_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda package: "1.4.2")
    with pytest.raises(drod.DrodError, match=r"needs Flower 1\.42, and 1\.4\.2 is installed"):
        fleet.init(tmp_path)


def test_a_server_without_its_proxy_does_not_start(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(drod.DrodError, match="apt install caddy"):
        fleet.server(tmp_path / "fleet")


@pytest.mark.parametrize(
    ("address", "host"),
    [("localhost:1", "127.0.0.1"), ("[::1]:1", "::1"), ("example.org:1", ""), ("192.0.2.1:1", "")],
)
def test_a_server_stays_on_loopback_unless_its_address_is_elsewhere(address, host):
    assert Address.parse(address).listener() == (host, 1)


def test_a_client_keeps_just_enough_history_to_repeat_two_rounds(tmp_path):
    store, empty = StateStore(tmp_path, "run"), ClientState.empty(8, 2, torch.device("cpu"))
    for number, version in enumerate(
        [START, *(Position(round, 0) for round in range(1, 11)), Position(10, 3)]
    ):
        store.save(version, ClientState(empty.images, empty.labels, empty.owned, offers=number))
    assert len(list(store.folder.iterdir())) == 4
    asked = (Position(11, 0), Position(10, 3), Position(10, 0), Position(9, 0), Position(1, 0))
    assert [store.before(version).offers for version in asked] == [11, 10, 9, 8, 8]


def test_the_first_formats_still_open(tmp_path):
    server, client = ServerFolder(SAMPLES / "server"), ClientFolder(SAMPLES / "client")
    assert (server.fleet_file().roster, client.address()) == ({"shed": 1}, ("127.0.0.1", 9443))
    assert client.settings({}).model.width == 4
    plan = read_record(SAMPLES / "server" / "run").plan
    state = StateStore(client.path, plan.run).latest()
    assert sorted(plan.classes[label] for label in state.labels) == ["cat", "dog"]
    assert (state.logits.shape, state.offers, plan.ladder["network"]["classes"]) == ((2, 2), 2, 2)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    folder = shutil.copytree(SAMPLES / "server", tmp_path / "server")
    listing, record = folder / "fleet.toml", folder / "run" / "checkpoint" / "fleet.json"
    listing.write_text(listing.read_text().replace("format = 1", "format = 2"))
    record.write_text(json.dumps({"format": 2}))
    for read in (ServerFolder(folder).fleet_file, lambda: read_record(folder / "run")):
        with pytest.raises(drod.DrodError, match="Upgrade drod"):
            read()
