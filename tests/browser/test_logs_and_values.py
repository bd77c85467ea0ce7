"""Crashes and logs, the charts of logged values, and the routes of edges."""

import math

from crowd import Crowd

from support.logs import send_log
from support.processes import wait_until
from support.protocol import start_talkers

MARKUP = "<img src=x onerror=alert(1)>"
TRACEBACK = f"""Traceback (most recent call last):
  File "train.py", line 41, in <module>
    loss = model(batch["{MARKUP}"])
KeyError: '{MARKUP}'
"""
DRAWN = """(label) => Chart.getChart(document.querySelector(`canvas[aria-label="${label}"]`))
    .data.datasets[0].data.map(({ x, y }) => [x, y])"""


def test_a_crash_leads_to_its_log_and_edges_name_their_routes(coordinator, dashboard):
    crowd = Crowd(coordinator, 2)
    edge = {"sentBytes": 5e6, "route": "PEER_ROUTE_SHM"}
    crowd.report(lambda _: (10, 0), lambda rank: {"edges": [edge | {"peer": 1 - rank}]})
    dashboard.open(coordinator, "/jobs/talk?rank=0")
    dashboard.sees(".inspector table", "to rank 1shared memory")
    dashboard.sees(".edge-label >> nth=0", "5 MB · 0 s · SHM")
    dashboard.sees(".sync", "over shared memory")
    dashboard.photograph("routes")
    dashboard.click("Log", "link")
    dashboard.sees(".details", "No output is kept")

    lines = "".join(f"\x1b[32mstep {step}\x1b[0m loss 0.5\n" for step in range(60))
    send_log(coordinator, "talk", 1, rank=0, tail=b"loading\n", newlines=1)
    tail = (lines + TRACEBACK).encode()
    send_log(coordinator, "talk", 2**63 + 1, rank=1, tail=tail, newlines=1064, exitStatus=1)
    dashboard.sees(".log", "Rank 0 on box, process 7loading")
    send_log(coordinator, "talk", 1, rank=0, tail=b"loading\ntraining\n", newlines=2)
    dashboard.sees(".log", "training")

    dashboard.click("Events", "link")
    dashboard.sees(".details pre", TRACEBACK)
    dashboard.page.locator(".details").scroll_into_view_if_needed()
    dashboard.photograph("crash")
    dashboard.click("Show its log", "link")
    dashboard.sees(".log", "Not kept: 1,000 earlier lines.step 0 loss 0.5")
    dashboard.counts(".details img", 0)
    dashboard.page.locator(".details").scroll_into_view_if_needed()
    dashboard.photograph("log")


def test_charts_each_value_by_time_or_step_and_offers_the_table(coordinator, dashboard):
    (talker,) = start_talkers(coordinator, 1, sync={"algorithm": "allreduce"})
    path = "/v1/jobs/talk/metrics"
    # It goes back once, as after a rewind.
    for count, step in enumerate((10, 20, 30, 20, 40), 1):
        talker.standing["progress"] = {"step": step}
        values = {"loss": math.exp(-count), "grad_norm": count} | (
            {MARKUP: -1} if step == 10 else {}
        )
        named = [{"name": name, "value": value} for name, value in values.items()]
        metrics = {"steps": 10 * count, "seconds": count, "lr": count / 8, "values": named}
        talker.call("Heartbeat", metrics=metrics)
        wait_until(lambda n=count: len(coordinator.call("GET", path)["points"]) == n, "a point")
    dashboard.open(coordinator, "/jobs/talk")
    dashboard.sees(".verdict[aria-label=Agreement]", "One replica")
    captions = dashboard.page.locator(".logged figcaption")
    dashboard.expect(captions).to_have_text(["Learning rate0.625", f"{MARKUP}-1", "grad_norm5"])
    assert len(dashboard.page.evaluate(DRAWN, "Learning rate over time")) == 5

    dashboard.click("By step", "link")
    dashboard.counts("canvas[aria-label='Loss by step']", 1)
    assert dashboard.page.evaluate(DRAWN, "grad_norm by step") == [[10, 1], [20, 4], [40, 5]]
    dashboard.page.locator(".logged").scroll_into_view_if_needed()
    dashboard.photograph("values")

    with dashboard.page.expect_download() as download:
        dashboard.click("Download CSV")
    assert download.value.suggested_filename == "talk.csv"
    table = coordinator.request("GET", f"{path}?format=csv").body
    assert download.value.path().read_bytes() == table
