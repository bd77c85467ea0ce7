"""What `rumor status` says of the sync, the links and a heal."""

import re

from support.troubles import report_a_slow_link, start_a_long_heal


def status(rumor, coordinator, name):
    return rumor("status", name, "--coordinator", coordinator.url).stdout


def test_it_names_the_host_of_a_slow_link_and_lets_no_escape_through(rumor, coordinator):
    report_a_slow_link(coordinator, "far\x1b[2Jaway")
    text = status(rumor, coordinator, "talk")
    assert "  sync          {algorithm: gossip, wire: fp32, every: 4" in text
    assert "  links         20 Mbit/s to 1 Gbit/s\n" in text
    assert re.findall(r"slow link +far.\[2Jaway has (.*)", text) == ["20 Mbit/s (rank 2)"]
    assert text.count("slow link") == 1
    assert "\x1b" not in text and "auto" not in text


def test_it_gives_the_choice_of_auto_with_its_reason(rumor, coordinator, small_job):
    coordinator.launch(small_job(sync={"algorithm": "auto"}))
    sync = coordinator.wait_for_state("small", "succeeded")["sync"]
    text = status(rumor, coordinator, "small")
    assert f"  sync          {{algorithm: {sync['inForce']['algorithm']}" in text
    assert sync["reason"] and f"  auto's reason {sync['reason']}\n" in text


def test_it_shows_how_far_a_heal_is_from_whom_and_for_how_long(rumor, coordinator, proxy):
    job = start_a_long_heal(coordinator, proxy)
    rows = status(rumor, coordinator, job.name).splitlines()[-3:]
    assert [row.split()[1] for row in rows] == ["active", "active", "healing"]
    pattern = r"\[(#+) +\] ([\d.]+) MB of 16.8 MB from ranks 0, 1, [\d.]+ \w+ left$"
    bar, megabytes = re.findall(pattern, rows[2])[0]
    assert abs(len(bar) - 20 * float(megabytes) / 16.8) <= 1.1
