"""The labelling page, and the requests that its script makes."""

import io
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from PIL import Image
from pydantic import BaseModel, Field

from drod._utils.errors import DrodError, printable
from drod.data.names import from_file_name, in_natural_order
from drod.data.pixels import UnreadableError, viewable_rgb
from drod.serving.decisions import Decisions
from drod.serving.folder import Photo, is_inside
from drod.serving.queues import Queue, Queues
from drod.serving.survey import Survey

MAX_SCREENFUL = 200

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/labelling/script.js": ("script.js", "text/javascript"),
    "/labelling/style.css": ("style.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; img-src 'self' data:",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SMALL_SIDE = 320
_LARGE_SIDE = 1280


class ShownPhoto(BaseModel):
    id: str
    name: str
    probability: float | None
    """Of the likeliest class, unless the photo is unknown or has not been looked at."""


class ShownGroup(BaseModel):
    key: str
    title: str
    suggestion: str
    size: int


class Progress(BaseModel):
    sizes: dict[Queue, int]
    has_model: bool
    version: int
    waiting: int
    unreadable: int
    undo: str | None
    """The label of the decision that can be undone. It is empty if that decision kept labels."""


class Screen(BaseModel):
    progress: Progress
    classes: list[str]
    groups: list[ShownGroup]
    group: str | None
    start: int
    photos: list[ShownPhoto]


class Choice(BaseModel):
    photos: Annotated[list[str], Field(min_length=1, max_length=MAX_SCREENFUL)]
    label: str | None
    """None confirms the labels that the photos have."""


class Outcome(BaseModel):
    photos: int
    label: str


class Labelling:
    """`client_folder` may hold a watching client's lists of held batches."""

    def __init__(self, survey: Survey, client_folder: Path) -> None:
        self._survey = survey
        self._decisions = Decisions(survey.listing.root)
        self._client_folder = client_folder

    def router(self) -> APIRouter:
        router = APIRouter(include_in_schema=False)
        for path, (name, kind) in _PAGE_FILES.items():
            router.get(path)(_page_file(name, kind))
        router.get("/labelling/progress")(self.progress)
        router.get("/labelling/screen")(self.screen)
        router.get("/labelling/photos/{photo}")(self.picture)
        router.post("/labelling/decide")(self.decide)
        router.post("/labelling/undo")(self.undo)
        return router

    def progress(self) -> Progress:
        with self._survey.lock:
            return self._progress(self._queues())

    def screen(
        self,
        queue: Queue,
        group: str = "",
        start: Annotated[int, Query(ge=0)] = 0,
        size: Annotated[int, Query(ge=1, le=MAX_SCREENFUL)] = 24,
    ) -> Screen:
        """Photos of `group` from `start` on. A group that has none left gives way to the queue's first."""
        with self._survey.lock:
            queues = self._queues()
            groups = queues.groups(queue)
            shown = next((one for one in groups if one.key == group), groups[0] if groups else None)
            if not (shown and shown.key == group and start < len(shown.photos)):
                start = 0
            return Screen(
                progress=self._progress(queues),
                classes=list(in_natural_order(self._survey.listing.classes() | self._model_classes())),
                groups=[
                    ShownGroup(
                        key=one.key,
                        title=printable(one.title),
                        suggestion=one.suggestion,
                        size=len(one.photos),
                    )
                    for one in groups
                ],
                group=shown and shown.key,
                start=start,
                photos=[self._shown(photo) for photo in shown.photos[start : start + size]] if shown else [],
            )

    def picture(self, photo: str, large: bool = False) -> Response:
        """The photo as a new JPEG, so that the browser never gets a user's file to interpret."""
        with self._survey.lock:
            root = self._survey.listing.root
            path = root / self._photo(photo, status=404).name
        if not is_inside(path, root):
            raise HTTPException(404, "That photo has become a link out of the folder.")
        try:
            image = viewable_rgb(path)
        except UnreadableError as error:
            raise HTTPException(415, f"That file is {error.fault}.") from error
        side = _LARGE_SIDE if large else _SMALL_SIDE
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
        image.save(content := io.BytesIO(), "JPEG", quality=85)
        return Response(
            content.getvalue(), 200, _HEADERS | {"Cache-Control": "private, max-age=600"}, "image/jpeg"
        )

    def decide(self, choice: Choice) -> Outcome:
        with self._survey.changing_files():
            listing = self._survey.listing
            photos = [self._photo(photo, status=409) for photo in dict.fromkeys(choice.photos)]
            if choice.label is None and not all(photo.label for photo in photos):
                raise HTTPException(422, "These photos have no label to keep. Give them a class.")
            try:
                label = (
                    None if choice.label is None else listing.class_name(choice.label, self._model_classes())
                )
            except DrodError as error:
                raise HTTPException(422, str(error)) from error
            try:
                self._decisions.decide(listing, photos, label)
            except DrodError as error:
                raise HTTPException(409, printable(str(error))) from error
        return Outcome(photos=len(photos), label=label or "")

    def undo(self) -> Outcome:
        with self._survey.changing_files():
            last = self._decisions.last
            try:
                photos = self._decisions.undo()
                self._survey.relist()
            except DrodError as error:
                raise HTTPException(409, printable(str(error))) from error
        return Outcome(photos=photos, label=last.label if last else "")

    def _queues(self) -> Queues:
        survey = self._survey
        survey.wake()
        return Queues(survey.listing, survey.looks, self._decisions.is_confirmed, self._client_folder)

    def _progress(self, queues: Queues) -> Progress:
        tier = self._survey.looks.tier
        return Progress(
            sizes=queues.sizes(),
            has_model=bool(tier),
            version=tier.version if tier else 0,
            waiting=queues.waiting,
            unreadable=queues.unreadable,
            undo=last.label if (last := self._decisions.last) else None,
        )

    def _model_classes(self) -> set[str]:
        return set(tier.classes) if (tier := self._survey.looks.tier) else set()

    def _photo(self, photo: str, status: int) -> Photo:
        if not (found := self._survey.listing.photos.get(photo)):
            raise HTTPException(status, "A photo on this screen has been moved or changed.")
        return found

    def _shown(self, photo: Photo) -> ShownPhoto:
        look = self._survey.looks.by_content.get(photo.content)
        probability = look.prediction.probability if look and not look.prediction.unknown else None
        return ShownPhoto(id=photo.id, name=printable(from_file_name(photo.name)), probability=probability)


def _page_file(name: str, kind: str) -> Callable[[], Response]:
    content = (files("drod.serving") / "page" / name).read_bytes()
    return lambda: Response(content, 200, _HEADERS, kind)
