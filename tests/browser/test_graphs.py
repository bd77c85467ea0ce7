"""The peer graph and the verdicts, on workers that only talk and so can report any figures."""

import re

import pytest
from crowd import Crowd

from support.protocol import start_talkers

MARKUP = "<img src=x onerror=alert(1)>"


def edges(dashboard):
    drawn = dashboard.page.locator(".graph .edge")
    return set(drawn.evaluate_all("edges => edges.map(edge => edge.dataset.edge)"))


def test_rounds_can_be_stepped_played_and_shared(coordinator, dashboard):
    start_talkers(coordinator, 16, topology={"graph": "bipartite-exponential"})
    topology = coordinator.call("GET", "/v1/jobs/talk/topology")
    rounds = [{f"{e['src']}>{e['dst']}" for e in each["edges"]} for each in topology["rounds"]]
    dashboard.open(coordinator, "/jobs/talk")
    dashboard.sees(".legend", "passive")
    assert edges(dashboard) == set().union(*rounds)

    graph = dashboard.page.locator(".graph")
    for key, number in (("ArrowRight", 0), ("ArrowRight", 1)):
        graph.press(key)
        dashboard.sees(".stepper", f"round {number}")
        assert edges(dashboard) == rounds[number]
    graph.press("ArrowUp")
    dashboard.sees(".inspector h2", "Rank 15")
    dashboard.photograph("16-round")

    dashboard.page.reload()
    dashboard.sees(".inspector h2", "Rank 15")
    assert edges(dashboard) == rounds[1]
    dashboard.click("Play")
    dashboard.page.wait_for_url(re.compile("round=3"))
    dashboard.click("Pause")


@pytest.mark.parametrize(
    ("paces", "verdict"),
    [
        ([(10, 0.6), (10, 0.0), (10, 0.6), (10, 0.6)], "Rank 1 is slow.*2.5× as long"),  # noqa: RUF001
        ([(10, 0.0), (10, 0.0), (10, 0.0), (4, 0.0)], "Rank 3 is slow"),
        ([(10, 0.0), (10, 0.0), (10, 0.0), (10, 0.7)], "Ranks 0, 1, 2 are slow"),
        ([(10, 0.7), (10, 0.0), (10, 0.35), (10, 0.7)], "Rank 1 is slow"),
        ([(10, 0.7), (10, 0.0)], "Rank 1 is slow"),
        ([(10, 0.6), (10, 0.62), (10, 0.58), (10, 0.6)], "Everyone waits"),
        ([(10, 0.0), (10, 0.05), (9, 0.0), (10, 0.1)], "Nobody is slow"),
    ],
    ids=["waited-for", "falls-behind", "most", "passes-it-on", "pair", "slow-links", "healthy"],
)
def test_the_slow_worker_is_the_one_that_does_not_wait(coordinator, dashboard, paces, verdict):
    Crowd(coordinator, len(paces)).report(lambda rank: paces[rank])
    dashboard.open(coordinator, "/jobs/talk")
    dashboard.sees(".verdict[aria-label=Pace]", re.compile(verdict))


def test_says_when_replicas_part_and_keeps_their_words_as_text(coordinator, dashboard):
    crowd = Crowd(coordinator, 3)
    agreement = ".verdict[aria-label=Agreement]"

    def report(loss, disagreement):
        """Rank 1's figures. The others are well."""
        values = [{"name": "loss", "value": loss}, {"name": MARKUP, "value": 1}]
        figures = {"disagreement": disagreement, "values": values}
        crowd.report(lambda _: (10, 0), lambda rank: figures if rank == 1 else {})

    report(1.0, 0.004)
    dashboard.open(coordinator, "/jobs/talk?rank=1")
    dashboard.sees(agreement, "Replicas agree")
    dashboard.sees(".inspector", MARKUP)
    report(1.0, 0.4)
    dashboard.sees(agreement, "Replicas disagreeThe furthest, rank 1, is 40%")
    report("NaN", 0.4)
    crowd.lose(2, MARKUP)
    dashboard.sees(agreement, "Rank 1 has diverged")
    dashboard.sees(".verdict[aria-label=Workers]", MARKUP)
    dashboard.sees(".details", MARKUP)
    dashboard.counts("main img", 0)


def test_a_thousand_nodes_show_their_trouble_and_one_nodes_edges(coordinator, dashboard):
    crowd = Crowd(coordinator, 1024)
    crowd.report(lambda rank: (10, 0.02 if rank == 700 else 0.6))
    crowd.lose(77, "its host is being drained")
    dashboard.open(coordinator, "/jobs/talk")
    dashboard.sees(".verdicts", re.compile("Rank 77 is lost.*Rank 700 is slow"))
    dashboard.sees(".panel", re.compile("on 1,023 nodes.*edges of node 700"))
    dashboard.counts(".graph .node", 1024)
    dashboard.expect(dashboard.page.locator(".callout")).to_contain_text(["77 lost", "700 slow"])
    assert {"700>701", "699>700"} <= edges(dashboard)
    dashboard.photograph("1024")

    dashboard.page.locator(".graph .node[data-rank='76']").click()
    dashboard.counts(".graph .edge[data-edge='76>78']", 1)
    assert all("76" in edge.split(">") for edge in edges(dashboard))
    dashboard.click("Workers", "link")
    first_cells = dashboard.page.locator(".details tbody tr:nth-child(-n+2) td:first-child")
    dashboard.expect(first_cells).to_have_text(["77", "700"])
    dashboard.fill("Filter", "1000")
    dashboard.expect(first_cells).to_have_text(["1000"])
    dashboard.click("Use dark theme")
    dashboard.photograph("1024-dark")
