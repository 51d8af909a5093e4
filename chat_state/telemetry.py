"""OpenTelemetry spans and metrics, if its API is installed. Nothing here holds what users wrote.

That rules out an exception's message, and a conversation's key, which may hold a user's id.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from inspect import signature
from time import monotonic
from typing import Any

from django.dispatch import Signal, receiver

from chat_state import signals
from chat_state.stores.records import Turn
from chat_state.stores.tokens import redact

# Other packages share the namespace, so it may be there without the API.
_IS_ON = bool(find_spec("opentelemetry") and find_spec("opentelemetry.metrics"))

if _IS_ON:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # Not the project's propagator, whose baggage is any caller's to fill.
    _propagator = TraceContextTextMapPropagator()
    _tracer, _meter = trace.get_tracer("chat_state"), metrics.get_meter("chat_state")
    _SECONDS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900]
    # Another package may have installed an API from before 1.30, which takes no buckets.
    _buckets: Any = {
        option: _SECONDS
        for option in signature(metrics.Meter.create_histogram).parameters
        if option == "explicit_bucket_boundaries_advisory"
    }
    _wait, _duration = (
        _meter.create_histogram(name, "s", about, **_buckets)
        for name, about in [
            ("chat_state.turn.wait", "From when a turn was queued until its first attempt."),
            ("chat_state.turn.duration", "How long an attempt's handler ran."),
        ]
    )
    _counters = {
        signals.turn_retrying: _meter.create_counter("chat_state.turn.retries", "{attempt}"),
        signals.turn_failed: _meter.create_counter("chat_state.turn.failures", "{turn}"),
    }

    @receiver(list(_counters))
    def _count(signal: Signal, sender: Any, error: BaseException, **kwargs: Any) -> None:
        _counters[signal].add(1, {"chat_state.channel": sender.name, **_type_of(error)})


def _is_tracing() -> bool:
    """Whether a tracer provider is configured.

    Another package often installs the API alone, and then spans would only cost time.
    """
    return _IS_ON and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def current_trace() -> str:
    """Return the current span as a W3C ``traceparent``, or "" if there is none."""
    carrier: dict[str, str] = {}
    if _IS_ON and trace.get_current_span() is not trace.INVALID_SPAN:
        _propagator.inject(carrier)
    return carrier.get("traceparent", "")


@contextmanager
def attempt(turn: Turn, parent: str) -> Iterator[None]:
    """Record the span and the metrics of one attempt, around its handler.

    ``parent`` is the ``current_trace`` of whoever caused the turn.
    """
    if not _IS_ON:
        yield
        return
    about = {"chat_state.channel": turn.conversation.channel, "chat_state.kind": turn.kind}
    if turn.attempt == 1 and turn.started_at:
        _wait.record(max(0, turn.started_at - turn.queued_at), about)
    own = {"chat_state.turn_id": turn.public_id, "chat_state.attempt": turn.attempt}
    started_at = monotonic()
    try:
        if parent or _is_tracing():
            context = _propagator.extract({"traceparent": parent}, Context())
            with _span("chat_state.attempt", about | own, context):
                yield
        else:
            yield
    finally:
        _duration.record(monotonic() - started_at, about)


def step(name: str) -> AbstractContextManager[None]:
    """Return a span to wrap the function of a ``once`` step in, if a trace is being recorded."""
    if not (_IS_ON and trace.get_current_span().is_recording()):
        return nullcontext()
    return _span("chat_state.step", {"chat_state.step": redact(name)}, None)


@contextmanager
def _span(name: str, attributes: dict[str, Any], context: Any) -> Iterator[None]:
    quietly: Any = {"record_exception": False, "set_status_on_exception": False}
    with _tracer.start_as_current_span(name, context, attributes=attributes, **quietly) as span:
        try:
            yield
        except Exception as error:
            span.set_attributes(_type_of(error))
            span.set_status(trace.StatusCode.ERROR)
            raise


def _type_of(error: BaseException) -> dict[str, str]:
    return {"error.type": type(error).__name__}
