"""A client's answer to each of the server's letters."""

from dataclasses import replace
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.device.holdings import Holdings
from drod.fleet.device.part import Part
from drod.fleet.terms import agreed_settings
from drod.fleet.wire import (
    BadParcel,
    Done,
    Farewell,
    Greeting,
    Letter,
    Opened,
    Parcel,
    Plan,
    Refusal,
    Scoring,
    Work,
    pack,
    unpack,
)
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers
from drod.nn.tensors import Tensors
from drod.settings import load_settings


class Device:
    def __init__(
        self,
        folder: Path,
        experiment: Experiment,
        holdings: Holdings,
        runtime: Runtime,
        workers: Workers,
        display: Display,
    ) -> None:
        """`experiment` is of the client's own settings. It alone says which code is loaded."""
        self._folder, self._own, self._holdings = folder, experiment, holdings
        self._runtime, self._workers, self._display = runtime, workers, display
        self._greeting: Greeting | None = None
        self._part: Part | None = None
        self.is_done = False
        self.refusal: DrodError | None = None
        """Why it is done, if not because the run is over."""

    def answer(self, parcel: Parcel) -> Parcel:
        try:
            opened = unpack(parcel)
        except BadParcel as fault:
            self._refuse(f"The server's message {fault}. Install the same drod on both machines.")
            return pack("", Refusal(reason="It cannot read this server's messages."))
        return pack(opened.ticket, *self._respond(opened))

    def _respond(self, opened: Opened) -> tuple[Letter, Tensors]:
        match opened.letter:
            case Greeting() as greeting:
                try:
                    self._settings = agreed_settings(self._own, greeting)
                except DrodError as error:
                    self._refuse(str(error))
                    return Refusal(reason=str(error)), {}
                self._greeting, self._part = greeting, None
                return self._holdings.census(), {}
            case Refusal(reason=reason):
                self._refuse(f"The server turns this client away. {reason}")
            case Plan() as plan if self._greeting:
                self._part = self._take_part(self._greeting.name, plan)
            case Work() as work if self._part:
                return self._part.work(work, opened.tensors)
            case Scoring() as scoring if self._part:
                return Done(), self._part.score(scoring, opened.tensors)
            case Farewell() if self._part:
                self._part.keep_final(opened.tensors)
                self.is_done = True
            case _:  # meant for this client before it was restarted; the server will greet it anew
                return Refusal(reason="It has not been greeted."), {}
        return Done(), {}

    def _take_part(self, name: str, plan: Plan) -> Part:
        experiment = replace(
            self._own, settings=load_settings(self._settings, {"fleet.budgets": plan.budgets})
        )
        return Part(
            self._folder, name, experiment, plan, self._holdings, self._runtime, self._workers, self._display
        )

    def _refuse(self, reason: str) -> None:
        self.is_done, self.refusal = True, DrodError(reason)
