"""A client's reply to each of the server's messages, in a single run and under `--watch` alike.

The learner's `Client` does the computing, and a `PhotoSource` says which photos there are.
"""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Protocol

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.data.dataset import Mask
from drod.exchange.messages import (
    BadMessage,
    ClassList,
    EvidenceRequest,
    GateRequest,
    HeldOutQuestion,
    Plan,
    Question,
    ScoreRequest,
)
from drod.exchange.payload import to_arrays, under
from drod.exchange.transport import Contribution, Response, counts_contribution, without_noise
from drod.fleet import wire
from drod.fleet.client_app.secure import SecureSteps, privacy_fault
from drod.fleet.gate import count_on_client
from drod.fleet.shared_settings import agreed_settings
from drod.fleet.wire import Refusal, Result
from drod.inbox.photos import PhotoGone
from drod.privacy.fixed_point import Arrays
from drod.runs.calibration import count_evidence
from drod.runs.client_data import ClientData
from drod.runs.client_scores import count_held_out
from drod.runs.learner import Client, HeldOutLabels
from drod.settings import Settings, load_settings


class CannotTakePart(DrodError):
    """Ends the client, after the server has been told the `reason`."""

    def __init__(self, text: str, reason: str = "") -> None:
        super().__init__(text)
        self.reason = reason or text


class PhotoSource(Protocol):
    """A client's photos: one dataset for a single run, or a folder that is watched."""

    watches: bool

    def introduce(self, handshake: wire.Handshake, settings: Settings) -> ClassList | wire.Report:
        """The answer to `handshake`, under the `settings` that were agreed."""

    def data_for(self, plan: Plan) -> tuple[Plan, ClientData]:
        """The plan as it holds for this client, and the photos for it."""

    def are_held_out_new(self, held_out: HeldOutLabels) -> Mask:
        """For each held-out photo, whether it came with the images that are being learnt."""

    def has_photos_in_model(self) -> bool:
        """Whether it counts as a judge of a secure total, though it may hold no image for the gate."""

    def may_repeat(self, sum_name: str) -> bool:
        """Whether that secure total is of fixed batches, and so is the same each time that it is opened."""

    def on_final_model(self, message: wire.FinalModel, arrays: Arrays) -> None:
        """Called once the learner has saved the model."""

    def has_news(self) -> bool:
        """Whether `introduce` would now give another answer."""

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Surrounds all work on the photos, and turns a fault of their storage into a `DrodError`."""


class ClientApp:
    def __init__(self, folder: Path, client: Client, photos: PhotoSource, display: Display) -> None:
        self._client = client
        self._photos = photos
        self._secure = SecureSteps(folder, display)
        self._settings = client.settings
        self._name = ""
        self._plan: Plan | None = None
        """Set while the client has joined a run."""
        self.is_done = False
        self.refusal: DrodError | None = None
        """Why it is done, if not because the run is over."""

    def answer(self, packet: wire.Packet) -> wire.Packet:
        request_id = ""
        try:
            request_id, message, arrays = wire.unpack(packet)
            with self._photos.explaining_errors():
                return wire.pack(request_id, *self._reply(message, arrays))
        except PhotoGone:  # the server puts its update off, and the next handshake sorts it out
            return wire.pack(request_id, Refusal(reason="One of its photos has just gone."))
        except BadMessage as fault:
            refusal = CannotTakePart(
                f"The server's message {fault}.", "It cannot read this server's messages."
            )
        except CannotTakePart as error:
            refusal = error
        self.is_done = True
        self.refusal = refusal
        return wire.pack(request_id, Refusal(reason=refusal.reason))

    def has_news(self) -> bool:
        """Called while it is idle. If true, it connects anew, and so is asked for its news."""
        with self._photos.explaining_errors():
            return self._photos.has_news()

    def _reply(self, message: wire.AnyMessage, arrays: Arrays) -> tuple[wire.AnyMessage, Arrays]:
        match message:
            case wire.Handshake():
                return self._shake_hands(message), {}
            case Refusal():
                raise CannotTakePart(f"The server turns this client away. {message.reason}")
            case Plan() if self._name:
                return self._join(message), {}
            case _ if self._plan:
                return self._reply_in_run(self._plan, message, arrays)
        # Sent before this client was restarted. The server will repeat the handshake.
        return Refusal(reason="It has had no handshake."), {}

    def _shake_hands(self, handshake: wire.Handshake) -> ClassList | wire.Report:
        if bool(handshake.orders) != self._photos.watches:
            side = "client" if self._photos.watches else "server"
            raise CannotTakePart(f"Only the {side} has --watch. Give it to both, or to neither.")
        try:
            self._settings = agreed_settings(self._client.settings, self._client.plugin_digests, handshake)
        except DrodError as error:
            raise CannotTakePart(str(error)) from error
        self._name = handshake.name
        self._plan = None
        return self._photos.introduce(handshake, self._settings)

    def _join(self, plan: Plan) -> wire.FileRequest | Result:
        plan, data = self._photos.data_for(plan)
        settings = load_settings(self._settings, {"fleet.budgets": plan.budgets})
        self._client.join(self._name, settings, plan, data)
        self._plan = plan
        return self._next_file()

    def _next_file(self) -> wire.FileRequest | Result:
        return wire.FileRequest(name=name) if (name := self._client.missing_file()) else Result()

    def _reply_in_run(
        self, plan: Plan, message: wire.AnyMessage, arrays: Arrays
    ) -> tuple[wire.AnyMessage, Arrays]:
        privacy = self._settings.privacy
        if fault := privacy_fault(message, privacy):
            raise CannotTakePart(f"The server {fault}.")
        match message:
            case wire.File() if self._client.missing_file() and "content" in arrays:
                self._client.store_file(arrays["content"].tobytes())
                return self._next_file(), {}
            case wire.Contribute():
                contribute = partial(self._contribution, plan, message.question, arrays)
                may_repeat = self._photos.may_repeat(message.sum)
                return self._secure.begin(
                    message.sum, self._name, privacy.min_clients, contribute, may_repeat
                )
            case wire.ShareSecrets() | wire.SendMasked() | wire.Unmask():
                return self._secure.step(message)
            case wire.FinalModel():
                self._client.save_final_model(under("model", arrays))
                self._photos.on_final_model(message, arrays)
                self.is_done = not self._photos.watches
                return Result(), {}
            case _ if isinstance(message, Question):
                response = self._response(plan, message, arrays)
                return Result(examples=response.examples, loss=response.loss), to_arrays(response.payload)
        return Refusal(reason="It did not expect that message."), {}

    def _response(self, plan: Plan, question: Question, arrays: Arrays) -> Response:
        if isinstance(question, HeldOutQuestion):
            return Response(self._counts(plan, question, arrays))
        return self._client.respond(question, arrays)

    def _contribution(self, plan: Plan, question: Question, arrays: Arrays) -> Contribution | None:
        if isinstance(question, GateRequest) and self._photos.has_photos_in_model():
            return without_noise(partial(self._counts, plan, question, arrays))
        if isinstance(question, HeldOutQuestion):
            return counts_contribution(question, self._counts(plan, question, arrays))
        return self._client.contribution(question, arrays)

    def _counts(self, plan: Plan, question: HeldOutQuestion, arrays: Arrays) -> Arrays:
        """The answers to the questions about held-out photos, which are the same for every learner."""
        if isinstance(question, ScoreRequest):
            return count_held_out(self._client, plan, question, arrays)
        if isinstance(question, EvidenceRequest):
            return count_evidence(self._client, plan, question, arrays)
        return count_on_client(
            self._client, self._photos.are_held_out_new(self._client.held_out()), question, arrays
        )
