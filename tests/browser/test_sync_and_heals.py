"""The sync in force and changing it, the links' rates, and a heal's progress."""

import math
import re

from support.troubles import limit_flows, report_a_slow_link, start_a_long_heal

MARKUP = "<img src=x onerror=alert(1)>"


def test_names_a_slow_link_and_keeps_its_host_as_text(coordinator, dashboard):
    report_a_slow_link(coordinator, MARKUP)
    dashboard.open(coordinator, "/jobs/talk")
    dashboard.sees(".verdict[aria-label=Pace]", f"The link of {MARKUP} is slow")
    dashboard.sees(".sync h2", "gossip in fp32, every 4 steps, staleness 1")
    dashboard.counts(".sync .badge", 0)
    dashboard.click("Links of 20 Mbit/s to 1 Gbit/s", "link")
    rows = [f"{MARKUP} slow220 Mbit/s12 ms", *(f"n{n}{n}1 Gbit/s12 ms" for n in (0, 1, 3))]
    dashboard.expect(dashboard.page.locator(".details tbody tr")).to_have_text(rows)
    dashboard.counts("main img", 0)
    dashboard.page.locator(".details").scroll_into_view_if_needed()
    dashboard.photograph("links")


def test_explains_auto_and_changes_the_sync_of_a_running_job(coordinator, scripted_job, dashboard):
    job = scripted_job(2, "pace=20", sync={"algorithm": "auto"}, device="cpu").start_rest()
    dashboard.provoke("400")
    dashboard.open(coordinator, f"/jobs/{job.name}")
    dashboard.sees(".sync", re.compile(r"autoexpects [\d.]+ m?s a step.*all-reduce"))
    dashboard.photograph("auto")

    algorithm = dashboard.page.get_by_label("Algorithm")
    dashboard.click("Sync…")
    dashboard.expect(algorithm).to_have_value("auto")
    algorithm.select_option("gossip")
    dashboard.page.get_by_label("Wire format").select_option("int4")
    dashboard.click("Change")
    dashboard.sees("dialog[open] [role=alert]", "sync.wire")
    dashboard.photograph("change-sync")

    algorithm.select_option("stream")
    dashboard.fill("Steps a round", "3")
    dashboard.fill("Outer momentum", "0.25")
    dashboard.click("Change")
    dashboard.sees(".sync h2", "stream in int4, every 3 steps")
    dashboard.counts(".sync .badge", 0)
    dashboard.sees(".panel", "2 nodes that average in the background")
    before = coordinator.job(job.name)["spec"]["sync"]
    assert before["outer"]["momentum"] == 0.25

    dashboard.click("Sync…")
    dashboard.page.get_by_label("Wire format").select_option("int8")
    dashboard.click("Change")
    dashboard.sees(".sync h2", "stream in int8, every 3 steps")
    assert coordinator.job(job.name)["spec"]["sync"] == before | {"wire": "int8"}

    dashboard.click("Sync…")
    algorithm.select_option("auto")
    dashboard.click("Change")
    dashboard.sees(".sync .badge", "auto")


def test_a_job_from_the_untouched_form_is_automatic(coordinator, dashboard):
    dashboard.open(coordinator, "/new")
    dashboard.sees("[id='sync.algorithm'] option:checked", "default (auto)")
    dashboard.click("Create job")
    dashboard.sees(".sync .badge", "auto")


def test_shows_a_heal_with_its_donors_until_it_is_done(coordinator, dashboard, proxy):
    dashboard.open(coordinator)
    job = start_a_long_heal(coordinator, proxy)
    dashboard.click(job.name, "link")
    dashboard.sees(".verdict[aria-label=Workers]", "2 of 3 liveRank 2 is healing")
    row = r"Rank 2 on .*\d\d%[\d.]+ MB of 16.8 MB[\d.]+ (s|min)0, 1"
    dashboard.sees(".heals tbody", re.compile(row))
    assert 10 <= int(dashboard.page.get_by_role("progressbar").get_attribute("aria-valuenow")) < 100
    dashboard.sees(".caption[data-state=healing]", re.compile(r"healing, \d\d%"))
    dashboard.counts("[data-donation='0>2'], [data-donation='1>2']", 2)
    dashboard.photograph("heal")

    limit_flows(proxy, math.inf)
    dashboard.sees(".verdict[aria-label=Workers]", "3 of 3 live")
    dashboard.expect(dashboard.page.locator(".heals")).to_be_hidden()
    dashboard.counts(".donation", 0)
