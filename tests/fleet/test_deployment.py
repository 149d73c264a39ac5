"""`init`, `server` and `client` as separate processes, over TLS through the proxy on loopback."""

import json
import shutil

import pytest
from fleet.commands import GATED_PLUGIN, assignments, is_alive, until
from fleet.sites import ROSTER, largest_difference

import drod
from drod import fleet
from drod.fleet.folders.address import free_address

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("caddy", "no_report")]

TWO_ROUNDS = {"train.rounds": 2}


class Deployment:
    def __init__(self, folder, commands, sites):
        self.root, self.run, self.gate = (
            folder / "fleet",
            folder / "fleet" / "server" / "run",
            folder / "gate",
        )
        self._commands, self._sites = commands, sites
        (plugin := folder / "gated.py").write_text(GATED_PLUGIN)
        settings = assignments(TWO_ROUNDS | {"plugins": [str(plugin)], "continual.method": "gated"})
        commands.start("fleet", "init", self.root, "demo", "--address", free_address(), *settings).ends_with(
            0
        )

    def server(self, *options):
        return self._commands.start("fleet", "server", self.root / "server", *options)

    def client(self, name, gate=None):
        arguments = ("fleet", "client", self.root / "clients" / name, "--data", self._sites.files[name])
        return self._commands.start(*arguments, **({"GATE": str(gate)} if gate else {}))

    def clients(self):
        """All of them, with shed stopping in the third round."""
        return {name: self.client(name, self.gate if name == "shed" else None) for name in ROSTER}

    def clients_by_round(self):
        return [json.loads(line)["clients"] for line in (self.run / "rounds.jsonl").read_text().splitlines()]


@pytest.fixture
def deployment(tmp_path, commands, sites):
    return Deployment(tmp_path, commands, sites)


def test_a_client_killed_mid_round_comes_back_with_its_buffer(deployment, sites, tmp_path):
    server, clients = deployment.server("--quorum", 1), deployment.clients()
    clients["shed"].until(deployment.gate.exists)
    clients["shed"].kill()
    clients["shed"] = deployment.client("shed")
    for command in (server, *clients.values()):
        command.ends_with(0)
    assert "Client shed has left" in server.output
    assert "with 10 buffered images" in clients["shed"].output
    assert largest_difference(deployment.run, sites.simulated(TWO_ROUNDS)) == 0

    shutil.rmtree(deployment.root / "server")
    exported = drod.export(deployment.root / "clients" / "shed", out=tmp_path / "shed.pt2")
    assert (exported.images, exported.agreement) == (20, 100)


def test_the_fleet_goes_on_without_a_killed_client_and_ends_once_that_is_revoked(deployment):
    server, clients = deployment.server(), deployment.clients()
    clients["shed"].until(deployment.gate.exists)
    clients.pop("shed").kill()
    server.until_it_says("Waiting for shed, whose images the run needs")
    fleet.revoke(deployment.root, "shed")
    for command in (server, *clients.values()):
        command.ends_with(0)
    assert deployment.clients_by_round() == [3, 3, 2, 2]


def test_a_killed_server_leaves_no_process_and_resumes_to_the_same_weights(deployment, sites):
    server, clients = deployment.server(), deployment.clients()
    clients["shed"].until(deployment.gate.exists)
    for name in ("hall", "porch"):
        clients[name].until_it_says("Task 2, round 1")
    started = server.descendants()
    server.kill()
    until(lambda: not any(map(is_alive, started)))
    deployment.gate.unlink()

    server = deployment.server()
    for command in (server, *clients.values()):
        command.ends_with(0)
    assert "Resuming" in server.output
    assert clients["hall"].output.count("Task 2, round 1") == 2
    assert deployment.clients_by_round() == [3, 3, 3, 3]
    assert largest_difference(deployment.run, sites.simulated(TWO_ROUNDS)) == 0
