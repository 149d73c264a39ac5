"""A client's reply to each of the server's messages. What it computes is up to its `RunHandler`."""

from collections.abc import Mapping
from typing import Protocol

from drod._utils.errors import DrodError
from drod.fleet import wire
from drod.fleet.shared_settings import agreed_settings
from drod.fleet.wire import Arrays, Refusal, Result
from drod.settings import Settings, load_settings


class RunHandler(Protocol):
    """What a client computes."""

    def join(self, name: str, settings: Settings, plan: wire.Plan) -> None:
        """Get ready for a run, with the settings that were agreed. Called again on each new connection."""

    def handle(self, request: wire.RoundRequest, arrays: Arrays) -> tuple[Result, Arrays]: ...

    def score(self, request: wire.ScoreRequest, arrays: Arrays) -> Arrays: ...

    def save_final_model(self, arrays: Arrays) -> None: ...


class ClientApp:
    def __init__(
        self,
        settings: Settings,
        plugin_digests: Mapping[str, str],
        classes: wire.ClassList,
        handler: RunHandler,
    ) -> None:
        self._own_settings, self._plugin_digests = settings, plugin_digests
        self._class_list, self._handler = classes, handler
        self._name, self._has_joined = "", False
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
                self._name, self._has_joined = message.name, False
                return self._class_list, {}
            case Refusal():
                self._refuse(f"The server turns this client away. {message.reason}")
            case wire.Plan() if self._name:
                settings = load_settings(self._settings, {"fleet.budgets": message.budgets})
                self._handler.join(self._name, settings, message)
                self._has_joined = True
            case wire.RoundRequest() if self._has_joined:
                return self._handler.handle(message, arrays)
            case wire.ScoreRequest() if self._has_joined:
                return Result(), self._handler.score(message, arrays)
            case wire.FinalModel() if self._has_joined:
                self._handler.save_final_model(arrays)
                self.is_done = True
            case _:  # sent before this client was restarted; the server will repeat the handshake
                return Refusal(reason="It has had no handshake."), {}
        return Result(), {}

    def _refuse(self, reason: str) -> None:
        self.is_done, self.refusal = True, DrodError(reason)
