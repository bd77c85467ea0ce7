"""The list, the form, resizing, and being signed out, disconnected or lost."""

from support.cluster import Coordinator

JSON_FIELD = "Other fields, or a whole job, as JSON"


def test_the_form_offers_the_coordinators_choices_and_previews_by_traits(coordinator, dashboard):
    choices = coordinator.call("GET", "/v1/choices")
    dashboard.open(coordinator, "/new")
    dashboard.counts("[id='sync.wire'] option", 1 + len(choices["wires"]))
    for traits in choices["algorithms"]:
        dashboard.page.get_by_label("Algorithm").select_option(traits["algorithm"])
        together = "average in the background" if traits["overlaps"] else "all-reduce together"
        dashboard.sees(".panel", "exponential on" if traits["usesGraph"] else together)


def test_the_form_previews_blames_fields_and_creates(coordinator, dashboard):
    coordinator.create({"name": "taken", "workers": 1})
    dashboard.provoke("400|409")
    dashboard.open(coordinator, "/new")
    dashboard.counts(".graph .node", 8)

    dashboard.fill("Workers", "12")
    dashboard.page.get_by_label("Peer graph").select_option("ring")
    dashboard.sees(".panel", "ring on 12 nodes")
    dashboard.fill("Replicas a group", "5")
    dashboard.sees("[id='sync.group.size-problem']", "5")
    dashboard.photograph("form")
    dashboard.fill("Replicas a group", "2")
    dashboard.sees(".panel", "ring on 6 nodes")
    dashboard.counts("[aria-invalid=true]", 0)

    for text, words in (("lrScale: 2", "not JSON"), ('{"lrScal": 2}', "lrScale")):
        dashboard.fill(JSON_FIELD, text)
        dashboard.sees("#rest-problem", words)
    dashboard.fill(JSON_FIELD, '\ufeff{"lrScale": 2, "sync": {"every": 3}}\r\n')
    dashboard.fill("Name", "taken")
    dashboard.click("Create job")
    dashboard.sees("#name-problem", "already a job")
    dashboard.fill("Name", " fresh ")
    dashboard.page.keyboard.press("Enter")
    dashboard.sees("h1", "fresh")
    spec = coordinator.job("fresh")["spec"]
    assert (spec["workers"], spec["lrScale"], spec["topology"]["graph"]) == (12, 2, "ring")
    assert (spec["sync"]["every"], spec["sync"]["group"]["size"]) == (3, 2)

    dashboard.click("Resize…")
    dashboard.page.locator("#size").fill("7")
    dashboard.click("Resize")
    dashboard.sees("dialog[open] .problem", "multiple of 2")
    dashboard.page.locator("#size").fill("16")
    dashboard.click("Resize")
    dashboard.counts(".graph .node", 8)
    assert coordinator.job("fresh")["spec"]["workers"] == 16
    dashboard.click("Jobs", "link")
    dashboard.counts("tbody tr", 2)
    dashboard.photograph("jobs")


def test_signing_in_leads_to_the_shared_link(processes, dashboard):
    coordinator = Coordinator(processes, token="an-admin-token-for-this-test")
    job_token = coordinator.create({"name": "guarded", "workers": 2})["token"]
    dashboard.provoke("401|403")
    dashboard.open(coordinator, "/jobs/guarded?tab=spec")
    for token, words in (("wrong", "refused"), ("wröng", "only ASCII"), (job_token, "refused")):
        dashboard.fill("Admin token", token)
        dashboard.click("Sign in")
        dashboard.sees(".sign-in .problem", words)
    dashboard.photograph("sign-in")
    dashboard.fill("Admin token", f" {coordinator.token} ")
    dashboard.click("Sign in")
    dashboard.sees(".details pre", '"name": "guarded"')
    assert coordinator.token not in dashboard.page.url
    assert job_token not in dashboard.page.content()

    dashboard.page.reload()
    dashboard.sees("h1", "guarded")
    dashboard.click("Sign out")
    dashboard.sees("h1", "Sign in")


def test_says_when_it_is_empty_disconnected_or_the_job_is_gone(coordinator, dashboard):
    dashboard.open(coordinator)
    dashboard.sees("main", "No jobs yet")
    coordinator.create({"name": "brief", "workers": 1})
    dashboard.click("brief", "link")
    dashboard.sees(".summary", "pending")

    dashboard.provoke("ERR_CONNECTION|ERR_EMPTY_RESPONSE|ERR_SOCKET|ERR_CONTENT_LENGTH|404")
    coordinator.process.kill()
    dashboard.sees("#connection", "Disconnected")
    dashboard.photograph("disconnected")
    coordinator.start()
    dashboard.expect(dashboard.page.locator("#connection")).to_be_hidden()

    coordinator.call("DELETE", "/v1/jobs/brief")
    dashboard.sees("main", "Not found")
