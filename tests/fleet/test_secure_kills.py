"""`kill -9` at each stage of a secure sum, with real processes."""

import signal
from pathlib import Path

import numpy as np
import pytest
import toy_encoders as toy
from fleet.in_memory import MemoryFleet

from drod import fleet
from drod.fleet.folders.address import free_address

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("caddy", "no_report")]

NAMES = ["ant", "bee", "cat", "dog"]
STAGES = ["Contribute", "ShareSecrets", "SendMasked", "Unmask"]


class SecureFleet:
    def __init__(self, folder, commands, encoders, sites):
        self._folder, self._commands, self.out = folder, commands, folder / "out"
        self._settings = {"model.encoders": encoders[2:], "data.image_size": 8, "runtime.cores": 1}
        self._settings["fleet.roster"] = dict.fromkeys(sites, 0)
        self._files = {
            site: toy.write_npz(
                folder / f"{site}.npz", toy.photos(NAMES, 9, seed), toy.photos(NAMES, 2, 50 + seed)
            )
            for seed, site in enumerate(sites)
        }
        secure = self._settings | {"privacy.secure_aggregation": True}
        self._folders = fleet.init(folder / "fleet", "frozen", address=str(free_address()), overrides=secure)

    def server(self, *options, dies_at=None):
        return self._start(dies_at, "server", self._folder / "fleet/server", "--out", self.out, *options)

    def client(self, site, dies_at=None):
        return self._start(dies_at, "client", self._folders[site], "--data", self._files[site])

    def assert_has_photos_of(self, sites):
        settings = self._settings | {"fleet.roster": dict.fromkeys(sites, 0)}
        plain = MemoryFleet(
            self._folder / "plain", {one: self._files[one] for one in sites}, settings, "frozen"
        )
        plain.run(deadline=5)
        np.testing.assert_equal(toy.totals(self.out), toy.totals(plain.out))

    def _start(self, dies_at, *arguments):
        if not dies_at:
            return self._commands.start("fleet", *arguments)
        dying = Path(__file__).with_name("dying.py")
        return self._commands.start("fleet", *arguments, program=["-P", str(dying)], DIE_AT=dies_at)


def test_clients_that_die_at_each_stage_leave_the_total_of_those_that_sent_theirs(
    tmp_path, commands, encoders
):
    made = SecureFleet(tmp_path, commands, encoders, [*"abcd", *map(str.lower, STAGES)])
    server = made.server("--deadline", 90)
    lasting = [made.client(site) for site in "abcd"]
    dying = {stage.lower(): made.client(stage.lower(), dies_at=stage) for stage in STAGES}
    for name, command in dying.items():
        command.ends_with(-signal.SIGKILL)
        fleet.revoke(tmp_path / "fleet", name)  # or the last task would wait for it
    for command in (server, *lasting):
        command.ends_with(0)
    made.assert_has_photos_of([*"abcd", "unmask"])


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_side_that_is_killed_at_each_stage_and_restarted_leaves_the_whole_total(
    tmp_path, commands, encoders, side
):
    made = SecureFleet(tmp_path, commands, encoders, "abc")
    starts = {
        "client": lambda **how: made.client("c", **how),
        "server": lambda **how: made.server("--quorum", 1, **how),
    }
    others = [made.client("a"), made.client("b"), *(starts[other]() for other in starts if other != side)]
    for stage in STAGES:
        starts[side](dies_at=stage).ends_with(-signal.SIGKILL)
    for command in (starts[side](), *others):
        command.ends_with(0)
    made.assert_has_photos_of("abc")
