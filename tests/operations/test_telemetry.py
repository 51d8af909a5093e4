import asyncio
from contextlib import suppress

import pytest

from chat_state import Retry, signals
from chat_state.testing.helpers import wait_until
from tests.support import sites
from tests.support.events import mention

sdk = pytest.importorskip("opentelemetry.sdk.trace")
from opentelemetry import metrics, trace  # noqa: E402
from opentelemetry.sdk.metrics import MeterProvider  # noqa: E402
from opentelemetry.sdk.metrics.export import InMemoryMetricReader  # noqa: E402
from opentelemetry.sdk.trace.export import SimpleSpanProcessor  # noqa: E402
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter  # noqa: E402

pytestmark = pytest.mark.backends("postgres")
tracer = trace.get_tracer("tests")


def observed(children, work):
    """In a process of its own, since providers can be set only once."""

    def run():
        provider, spans, reader = (
            sdk.TracerProvider(),
            InMemorySpanExporter(),
            InMemoryMetricReader(),
        )
        provider.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider), metrics.set_meter_provider(MeterProvider([reader]))
        work()
        names = {span.context.span_id: span.name for span in spans.get_finished_spans()}
        tree = [
            (s.name, names.get(s.parent and s.parent.span_id)) for s in spans.get_finished_spans()
        ]
        data = reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        counts = {
            m.name: [getattr(p, "count", 0) or p.value for p in m.data.data_points] for m in found
        }
        everything = "".join(span.to_json() for span in spans.get_finished_spans()) + str(data)
        return tree, counts, everything

    return children.fork(run).result()


@pytest.mark.parametrize("delivery", ["inline", "background"])
@pytest.mark.parametrize("is_async", [False, True])
def test_attempts_and_steps_are_in_the_requests_trace(make_channel, children, delivery, is_async):
    def own(name):
        tracer.start_span(name).end()

    def answer(thread, message):
        token = thread.callback("go", 1)
        own("in handler"), thread.once(token, lambda: own("in step"))
        raise OSError(message.text)

    async def aanswer(thread, message):
        token = await thread.acallback("go", 1)
        own("in handler"), await thread.aonce(token, lambda: own("in step"))
        raise OSError(message.text)

    def work():
        channel, events = make_channel(delivery=delivery, retry=Retry(attempts=2, delay=0)), []
        channel.on_message(aanswer if is_async else answer)
        signals.turn_failed.connect(lambda event, **kwargs: events.append(event), weak=False)
        with tracer.start_as_current_span("request"), suppress(OSError):
            event = mention("private", conversation="private")
            asyncio.run(channel.adispatch(event)) if is_async else channel.dispatch(event)
        wait_until(lambda: events == [event])

    tree, counts, everything = observed(children, work)
    attempt, step = "chat_state.attempt", "chat_state.step"
    expected = [(attempt, "request"), ("in handler", attempt)] * 2
    assert sorted(tree, key=str) == sorted(
        [*expected, (step, attempt), ("in step", step), ("request", None)], key=str
    )
    names = {"wait": [1], "duration": [2], "retries": [1], "failures": [1]}
    assert counts == {f"chat_state.turn.{name}": count for name, count in names.items()}
    assert "OSError" in everything and "private" not in everything and "cs_" not in everything


def test_a_worker_in_another_process_goes_on_with_the_trace(
    make_channel, children, broker, backend, store, tape
):
    parent = trace.SpanContext(0xABC, 0xDEF, is_remote=False)
    channel = make_channel(delivery="celery")
    channel.on_message(lambda thread, message: None)
    with trace.use_span(trace.NonRecordingSpan(parent)):
        channel.dispatch(mention(data={"trace": True}))
    env = sites.project(backend, store, tape, {"bot": ["celery", {}]}, CELERY_BROKER_URL=broker.url)
    sites.celery(children, "tests.project.celery", env, *sites.WORKER, "-c", "1")
    assert tape.wait_for("trace") == [[0xABC]]
