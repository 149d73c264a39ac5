"""Counts of the answers, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from drod.deploy.predictor import LoadedTier
from drod.deploy.return_types import Prediction

_CERTAINTIES = ("sure", "not sure", "unknown")
_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._answers = Counter(
            "drod_answers", "Answers, by likeliest class.", ["class", "certainty"], registry=registry
        )
        self._refusals = Counter("drod_refusals", "Bodies without an answer.", ["status"], registry=registry)
        self._seconds = Histogram(
            "drod_answer_seconds", "Time to decode and classify.", buckets=_SECONDS, registry=registry
        )
        self._version = Gauge("drod_model_version", "The fleet's version in use, or 0.", registry=registry)

    def count_answer(self, prediction: Prediction, seconds: float) -> None:
        certainty = "unknown" if prediction.unknown else "sure" if prediction.sure else "not sure"
        self._answers.labels(prediction.label, certainty).inc()
        self._seconds.observe(seconds)

    def count_refusal(self, status: int) -> None:
        self._refusals.labels(status).inc()

    def text(self, tier: LoadedTier | None) -> bytes:
        self._version.set(tier.version if tier else 0)
        # A series that began with its first answer would hide that answer from rate().
        for name in tier.classes if tier else ():
            for certainty in _CERTAINTIES:
                self._answers.labels(name, certainty)
        return generate_latest(self._registry)
