"""The dashboard on real workers: one is slow, one is killed, and a job runs to its end."""

import re

WORKERS, PACE, AGREEMENT = (
    f".verdict[aria-label={topic}]" for topic in ("Workers", "Pace", "Agreement")
)


def test_names_the_straggler_and_the_dead_and_shows_the_recovery(
    coordinator, scripted_job, dashboard
):
    job = scripted_job(4, "pace=10", name="live", device="cpu")
    dashboard.open(coordinator)
    dashboard.click("live", "link")
    dashboard.sees(WORKERS, "0 of 4 live")
    dashboard.counts(".graph [data-state=missing].node", 4)

    straggler = job.start(2, "pace=150")
    job.start_rest()
    dashboard.sees(WORKERS, "4 of 4 live")
    dashboard.sees(PACE, "Rank 2 is slow")
    dashboard.sees(AGREEMENT, re.compile(r"The furthest, rank \d, is [\d.]+"))
    dashboard.counts(".graph .edge", 8)
    dashboard.page.wait_for_function("() => Object.keys(Chart.instances).length >= 3")
    dashboard.photograph("4-slow")

    dashboard.page.locator(".graph .node[data-state=slow][data-rank='2']").click()
    dashboard.sees(".inspector", re.compile(rf"Rank 2slow.*Process{straggler.pid}"))
    dashboard.sees(
        ".inspector table", re.compile(r"to rank \d(shared memory|TLS)0\.5[\d.]+ k?B[\d.]+ m?s")
    )
    dashboard.photograph("4-worker")
    dashboard.page.keyboard.press("Escape")

    job.kill(2)
    dashboard.sees(WORKERS, "Rank 2 is lost")
    dashboard.sees(".graph .node[data-state=lost]", "Rank 2")
    dashboard.sees(".panel", "on 3 nodes")
    dashboard.counts(".graph .edge[data-edge*='2']", 0)
    dashboard.counts(".graph .edge[data-edge='3>0']", 1)
    dashboard.counts(".details .badge[data-state=lost]", 1)
    dashboard.page.emulate_media(color_scheme="dark")
    dashboard.photograph("4-lost-dark")

    dashboard.page.get_by_label("Epoch", exact=True).select_option("1")
    dashboard.sees(".panel", "on 4 nodes")
    dashboard.counts(".graph .node[data-state=lost]", 0)
    dashboard.page.go_back()

    job.start(2)
    dashboard.sees(WORKERS, "4 of 4 liveThe last loss was rank 2")
    dashboard.click("Cancel…")
    dashboard.click("Cancel the job")
    dashboard.sees(".summary", "cancelled")
    dashboard.sees(".result", "Workers: 1 lost.")
    dashboard.counts(".graph .node[data-state=stopped]", 4)
    assert coordinator.job("live")["state"] == "cancelled"


def test_shows_a_finished_pipeline_with_its_grid_and_chains(coordinator, dashboard, small_job):
    spec = small_job(workers=4, grid={"axes": ["pipe", "data"], "dims": [2, 2]})
    for operator, stage in zip(spec["model"]["ops"], (0, 0, 1, 1), strict=True):
        operator["stage"] = stage
    coordinator.launch(spec)
    dashboard.open(coordinator, "/jobs/small?tab=grid")
    dashboard.sees(".summary", re.compile("succeeded.*60 of 60.*accuracy.*on test data"))
    dashboard.sees(".result", "1,920 of 1,920 planned samples (100%). Workers: 4 of 4 finished")
    dashboard.sees(".result", f"The model is {spec['output']}/model.safetensors.")
    dashboard.sees(WORKERS, "4 of 4 finished")
    dashboard.sees(".legend", "group of 2 ranks")
    dashboard.counts(".graph .node[data-state=finished]", 2)
    cells = dashboard.page.locator(".replica .cells")
    dashboard.expect(cells).to_have_text(["02", "13"])

    dashboard.click("Plan", "link")
    chains = coordinator.call("GET", "/v1/jobs/small/plan")["chains"]
    dashboard.counts(".chain", len(chains))
    dashboard.sees(".chain[data-kind=forward] >> nth=0", "fc1, act")
    dashboard.page.locator(".details").scroll_into_view_if_needed()
    dashboard.photograph("plan")
