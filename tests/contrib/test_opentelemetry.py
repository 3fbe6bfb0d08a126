import json

import pytest

pytestmark = pytest.mark.usefixtures("database")

TRACING = """
        import json
        from django.core.management import call_command
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        def as_line(span):
            parent = span.parent and span.parent.span_id
            return f"span {json.dumps([span.name, span.context.trace_id, span.context.span_id, parent])}\\n"

        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=as_line)))
        trace.set_tracer_provider(provider)
"""


def spans(output):
    lines = [json.loads(line.removeprefix("span ")) for line in output.splitlines() if line.startswith("span ")]
    return {name.split()[0]: rest for name, *rest in lines}


@pytest.mark.soak
def test_one_trace_spans_request_publication_and_handler(rabbit, configure, processes):
    configure(DELIVERY="outbox")  # So that the consumer does not send, and each span has its own process.
    consumer = processes.script(f"""{TRACING}
        flu.subscribe({rabbit.name("work")!r}, id="work")(lambda event: None)
        call_command("flu", "consume")
    """)
    consumer.wait_for_output("Serving queue")
    output = processes.script(f"""{TRACING}
        with trace.get_tracer("test").start_as_current_span("request"):
            flu.publish("traced", {{}})
        call_command("flu", "relay", "--once")
    """).finish()
    consumer.wait_for_output("span ")
    seen = spans(output + consumer.output)
    trace_id, request_id, _ = seen["request"]
    assert [(seen[name][0], seen[name][2]) for name in ("send", "process")] == [(trace_id, request_id)] * 2
    rabbit.one()
    (message,) = rabbit.messages
    assert message.headers == {"traceparent": json.loads(message.body)["meta"]["traceparent"]}
    assert (message.properties["message_id"], message.properties["delivery_mode"]) == (message.event.id, 2)


def test_absent_extras_cost_nothing(processes):
    code = """
import sys
sys.modules.update(dict.fromkeys(["opentelemetry", "prometheus_client"]))
import django; django.setup()
from flu_django import signals
from flu_django.events import wire
print(wire.meta_contributors, signals.batch_published.receivers, signals.handler_running.receivers)
"""
    assert processes.python("-c", code).finish() == "[] [] []\n"


def test_span_of_a_batch_links_to_the_trace_of_each_event(each_broker, processes):
    output = processes.script(f"""{TRACING}
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        provider.add_span_processor(export.SimpleSpanProcessor(exporter := InMemorySpanExporter()))

        @flu.subscribe({each_broker.name("work")!r}, id="work", batch=2)
        def work(events):
            import os, signal
            os.kill(os.getpid(), signal.SIGTERM)

        call_command("flu", "declare")
        for _ in range(2):
            with trace.get_tracer("test").start_as_current_span("request"):
                flu.publish("traced", {{}})
        call_command("flu", "consume")
        finished = exporter.get_finished_spans()
        (batch,) = (span for span in finished if span.name.startswith("process"))
        requests = [span.context.span_id for span in finished if span.name == "request"]
        linked = [link.context.span_id for link in batch.links]
        print("result", linked == requests, batch.attributes["messaging.batch.message_count"])
        for span in finished:
            print(span.name, "through", span.attributes.get("messaging.system"))
    """).finish()
    assert "result True 2" in output
    system = "database" if each_broker.url == "database://" else "rabbitmq"
    assert output.count(f"send {each_broker.exchange} through {system}") == 2
    assert f"process {each_broker.name('work')} through {system}" in output
