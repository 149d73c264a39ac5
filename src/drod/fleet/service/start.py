"""Starts a server that watches, after every check that can be made before a photo comes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod._utils.files import locked
from drod.data import load_labelled
from drod.fleet.folders.address import Address
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.link import Link
from drod.fleet.server_app.settings import server_settings
from drod.fleet.server_app.waiting import WaitPolicy
from drod.fleet.service.policy import UpdatePolicy
from drod.fleet.service.record import CURRENT_LINK, LOCK_FILE, ServiceFolder
from drod.fleet.service.server import Service
from drod.fleet.service.versions import open_service
from drod.learners import learner_for
from drod.runs.extension.settings import NOT_INHERITED
from drod.settings import Settings
from drod.settings.keys import flatten
from drod.settings.privacy_checks import check_groups

# `status` takes the lock for a moment, to see whether a server has it.
_SECONDS_FOR_LOCK = 2


@contextmanager
def watching_server(
    home: ServerFolder,
    out: Path,
    data: str | None,
    extend: Path | None,
    overrides: Mapping[str, Any],
    policies: tuple[WaitPolicy, UpdatePolicy],
    status: Address | None,
    open_link: Callable[[], AbstractContextManager[Link]],
    display: Display,
) -> Iterator[Service]:
    folder = ServiceFolder(out.absolute())
    given = flatten(overrides)
    if named := [key for key in NOT_INHERITED if key in given]:
        raise DrodError(f"Under --watch each update is one task, so {named[0]} cannot be set.")
    settings = server_settings(home, folder.version(0), data, None, given | NOT_INHERITED)
    _check(settings)
    learner = learner_for(settings)
    has_begun = extend or (folder.path / CURRENT_LINK).exists()
    if not has_begun:
        learner.check_setup(settings, folder.version(0), display)
    elif not (folder.path / CURRENT_LINK).exists():
        check_groups(settings)
    if data:
        load_labelled(settings.data, display)
    with ExitStack() as stack:
        stack.enter_context(locked(folder.path / LOCK_FILE, "Stop it first.", _SECONDS_FOR_LOCK))
        open_service(folder, home, learner.resolve(settings)[0], extend)
        if status:
            from drod.fleet.service.web import status_page

            stack.enter_context(status_page(folder, status, display))
        yield Service(folder, settings, stack.enter_context(open_link()), *policies, display)


def _check(settings: Settings) -> None:
    require_extra("onnx", "Under --watch the server builds each model.onnx, which")
    if settings.fleet.participation < 1:
        raise DrodError(
            "Under --watch a site trains in every round of its batch. Set fleet.participation to 1."
        )
    if settings.privacy.dropouts:
        raise DrodError(
            "Under --watch an update is made anew without a site that drops out. Set privacy.dropouts to 0."
        )
    if settings.data.validation:
        raise DrodError("Under --watch the gate uses the held-out photos. Set data.validation to 0.")
