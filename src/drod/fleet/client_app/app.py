"""A client's reply to each of the server's messages. What it computes is up to its `RunHandler`."""

from collections.abc import Callable, Mapping
from typing import Protocol

from drod._utils.errors import DrodError
from drod.fleet import wire
from drod.fleet.shared_settings import agreed_settings
from drod.fleet.wire import Arrays, Refusal, Result
from drod.settings import Settings, load_settings


class RunHandler(Protocol):
    """A client's work in one run."""

    def handle(self, request: wire.RoundRequest, arrays: Arrays) -> tuple[Result, Arrays]: ...

    def score(self, request: wire.ScoreRequest, arrays: Arrays) -> Arrays: ...

    def save_final_model(self, arrays: Arrays) -> None: ...


class ClientApp:
    def __init__(
        self,
        settings: Settings,
        plugin_digests: Mapping[str, str],
        class_list: wire.ClassList,
        join_run: Callable[[str, Settings, wire.Plan], RunHandler],
    ) -> None:
        """`join_run` gets this client's name, the agreed settings and the server's plan."""
        self._own_settings, self._plugin_digests = settings, plugin_digests
        self._class_list, self._join_run = class_list, join_run
        self._name: str | None = None
        self._run: RunHandler | None = None
        self.is_done = False
        self.refusal: DrodError | None = None
        """Why it is done, if not because the run is over."""

    def answer(self, packet: wire.Packet) -> wire.Packet:
        try:
            request_id, message, arrays = wire.unpack(packet)
            return wire.pack(request_id, *self._reply(message, arrays))
        except wire.BadPacket as fault:
            self._refuse(f"The server's message {fault}. Install the same drod on both machines.")
            return wire.pack("", Refusal(reason="It cannot read this server's messages."))

    def _reply(self, message: wire.Message, arrays: Arrays) -> tuple[wire.Message, Arrays]:
        match message:
            case wire.Handshake():
                try:
                    self._settings = agreed_settings(self._own_settings, self._plugin_digests, message)
                except DrodError as error:
                    self._refuse(str(error))
                    return Refusal(reason=str(error)), {}
                self._name, self._run = message.name, None
                return self._class_list, {}
            case Refusal():
                self._refuse(f"The server turns this client away. {message.reason}")
            case wire.Plan() if self._name is not None:
                settings = load_settings(self._settings, {"fleet.budgets": message.budgets})
                self._run = self._join_run(self._name, settings, message)
            case wire.RoundRequest() if self._run:
                return self._run.handle(message, arrays)
            case wire.ScoreRequest() if self._run:
                return Result(), self._run.score(message, arrays)
            case wire.FinalModel() if self._run:
                self._run.save_final_model(arrays)
                self.is_done = True
            case _:  # sent before this client was restarted; the server will repeat the handshake
                return Refusal(reason="It has had no handshake."), {}
        return Result(), {}

    def _refuse(self, reason: str) -> None:
        self.is_done, self.refusal = True, DrodError(reason)
