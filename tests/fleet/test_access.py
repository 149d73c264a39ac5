"""Who and what a running server lets in. Everything here is on loopback, and started by the test."""

import shutil
import ssl
import time
from contextlib import closing
from datetime import datetime, timedelta
from types import SimpleNamespace

import httpx
import psutil
import pytest
import tiny
import uvicorn
from fleet.commands import Commands, assignments
from fleet.sites import IN_CLEAR
from flwr.cli.build import build_fab_from_files
from flwr.proto.control_pb2 import ListRunsRequest, RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient

import drod
from drod import fleet
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.flower.http import open_client
from drod.fleet.flower.server_end import EMPTY_APP
from drod.fleet.folders import keys
from drod.fleet.folders.address import Address, free_address
from drod.fleet.folders.reading import ClientFolder
from drod.fleet.wire import ClassList, pack, unpack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(caddy, tmp_path_factory):
    """A server that is still waiting for its clients."""
    folder, address = tmp_path_factory.mktemp("access"), free_address()
    with closing(Commands(folder)) as commands:
        commands.start(
            "fleet", "init", folder / "fleet", "demo", "--address", address, *assignments({})
        ).ends_with(0)
        server = commands.start("fleet", "server", folder / "fleet" / "server")
        server.until_it_says("Listening")
        authority = (folder / "fleet" / "server" / "authority.crt").read_text()
        yield SimpleNamespace(server=server, address=address, authority=authority, root=folder / "fleet")


def listeners(server):
    return {
        Address(*connection.laddr)
        for process in server.descendants()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def join(folder, sites):
    fleet.client(folder, data=sites.files["shed"])


def test_a_run_submitted_through_the_public_port_is_refused(running):
    (private,) = listeners(running.server) - {running.address}
    assert private.host == "127.0.0.1"
    submission = StartRunRequest(fab=Fab(content=build_fab_from_files({"pyproject.toml": EMPTY_APP})[0]))
    with (
        open_client(ControlHttpClient, running.address, running.authority) as outside,
        open_client(ControlHttpClient, private, running.authority) as inside,
    ):
        registration = RegisterNodeRequest(public_key=keys.new_client_key().public.encode())
        for call, request in ((outside.StartRun, submission), (outside.RegisterNode, registration)):
            with pytest.raises(httpx.HTTPStatusError, match="403"):
                call(request)
        assert len(inside.ListRuns(ListRunsRequest()).run_dict) == 1
        # The submission is sound, so it is the proxy that refused it.
        assert inside.StartRun(submission).run_id


def test_flower_neither_calls_home_nor_runs_apps(running):
    (superlink,) = (one for one in running.server.descendants() if "flower-superlink" in one.cmdline()[1])
    environment = superlink.environ()
    assert (environment["FLWR_TELEMETRY_ENABLED"], environment["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
    assert "--disable-runtime-dependency-installation" in superlink.cmdline()
    assert not superlink.children()


def test_only_the_routes_that_clients_use_pass_the_proxy(running):
    trust = ssl.create_default_context(cadata=running.authority)
    with httpx.Client(base_url=f"https://{running.address}", verify=trust, trust_env=False) as web:
        closed = (
            "/docs",
            "/v1/runtime/pull-messages",
            "/v1/fleet/register-node",
            "/v1/fleet/pull-messages/x",
        )
        for path in (*closed, "/v1/fleet/%2e%2e/control/start-run"):
            assert web.post(path).status_code == 403, path
        assert web.get("/v1/fleet/pull-messages").status_code == 403
        unsigned = web.post("/v1/fleet/pull-messages", headers={"content-type": "application/protobuf"})
        assert unsigned.status_code == 401
    assert httpx.post(f"http://{running.address}/v1/fleet/pull-messages", trust_env=False).status_code == 400


@pytest.mark.parametrize("through_proxy", [False, True])
def test_an_idle_connection_is_given_up_before_flower_closes_it(running, through_proxy):
    (private,) = listeners(running.server) - {running.address}
    (superlink,) = (one for one in running.server.descendants() if "flower-superlink" in one.cmdline()[1])

    def callers():
        """The ports from which the SuperLink has open connections."""
        return {one.raddr.port for one in superlink.net_connections() if one.raddr}

    with open_client(
        FleetHttpClient, running.address if through_proxy else private, running.authority
    ) as calls:

        def call():
            with pytest.raises(httpx.HTTPStatusError, match="401"):
                calls.PullMessages(PullMessagesRequest())

        call()
        earlier = callers()
        time.sleep(uvicorn.Config("").timeout_keep_alive - 1)
        call()
        assert callers() - earlier, "a connection that Flower was about to close was used again"


def test_an_unknown_key_is_refused(running, sites, tmp_path):
    stranger = shutil.copytree(running.root / "clients" / "shed", tmp_path / "stranger")
    (stranger / "client.key").write_text(keys.new_client_key().private)
    with pytest.raises(drod.DrodError, match="revoked or unknown"):
        join(stranger, sites)
    assert "shed has joined" not in running.server.output


def test_a_key_that_is_revoked_while_in_use_is_refused_and_a_new_one_is_taken(
    running, sites, commands, tmp_path
):
    client = commands.start(
        "fleet", "client", running.root / "clients" / "porch", "--data", sites.files["porch"]
    )
    running.server.until_it_says("porch has joined")
    commands.start("fleet", "revoke", running.root / "server", "porch").ends_with(0)
    client.ends_with(3)
    assert "revoked or unknown" in client.output
    assert "The key of client porch is revoked" in running.server.output

    renewed = fleet.add(running.root / "server", "porch", tier=1, out=tmp_path / "porch")
    client = commands.start("fleet", "client", renewed, "--data", sites.files["porch"])
    client.until(lambda: running.server.output.count("porch has joined") == 2)


def test_a_client_does_not_talk_to_another_fleets_server(running, sites, tmp_path):
    others = fleet.init(
        tmp_path / "other", "demo", address=str(running.address), clients={"shed": 0}, overrides=IN_CLEAR
    )
    with pytest.raises(drod.DrodError, match="no valid certificate of this fleet"):
        join(others["shed"], sites)


@pytest.mark.parametrize("seconds", [6, 3600, -3600])
def test_a_client_whose_clock_is_wrong_gets_through(running, sites, monkeypatch, seconds):
    wrong = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(seconds=seconds))
    monkeypatch.setattr("drod.fleet.flower.signing.datetime", wrong)
    with pytest.raises(drod.DrodError, match="differ in seed"):  # which only the handshake can tell it
        fleet.client(running.root / "clients" / "hall", data=sites.files["hall"], overrides={"seed": 8})


def test_a_client_with_other_settings_is_told_so_and_named(running, sites):
    with pytest.raises(drod.DrodError, match=r"differ in seed \(0 on the server, 7 on the client\)"):
        fleet.client(running.root / "clients" / "hall", data=sites.files["hall"], overrides={"seed": 7})
    running.server.until_it_says("Client hall cannot join. Server and client differ in seed")


def test_an_oversized_reply_is_rejected_and_named(running):
    class Talkative:
        is_done = False

        def has_news(self):
            return False

        def answer(self, packet):
            self.is_done = True
            return pack(unpack(packet).request_id, ClassList())._replace(body=bytes(range(256)) * 2**17)

    FlowerNode(ClientFolder.find(running.root / "clients" / "hall"), tiny.Notes()).serve(Talkative())
    running.server.until_it_says("Client hall cannot join. Its reply is oversized")


def test_a_second_server_is_refused_the_folder_and_the_port(running, tmp_path):
    with pytest.raises(drod.DrodError, match="Another process is using"):
        fleet.server(running.root)
    fleet.init(tmp_path / "other", "demo", address=str(running.address))
    with pytest.raises(drod.DrodError, match="Cannot listen on"):
        fleet.server(tmp_path / "other")
