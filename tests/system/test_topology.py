"""`rumor topology` and `rumor grid`, against the reference and the conformance cases."""

import json
import re

import numpy as np
import pytest

import reference_graphs as reference

HOP_GRAPHS = [
    "exponential",
    "two-way-exponential",
    "bipartite-exponential",
    "linear",
    "bipartite-linear",
    "ring",
]
STAR = {
    "nodes": 3,
    "rounds": [
        {"edges": [{"src": 0, "dst": 1, "weight": 0.3}, {"src": 0, "dst": 2, "weight": 0.6}]},
        {"edges": [{"src": 1, "dst": 0, "weight": 0.1}, {"src": 2, "dst": 0, "weight": 0.5}]},
    ],
}


@pytest.fixture
def topology(rumor):
    def printed(graph, nodes, peers=1):
        flags = ["--graph", graph, "--nodes", nodes, "--peers", peers, "--json"]
        return json.loads(rumor("topology", *flags).stdout)

    return printed


def matrices_of(printed):
    rounds = reference.listed_rounds(printed["rounds"])
    return [reference.share_matrix(edges, printed["nodes"]) for edges in rounds]


def read_cases(path):
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    assert cases
    return cases


@pytest.mark.parametrize(
    ("graph", "sizes"),
    [(graph, [(1, 1), (10, 1), (12, 2)]) for graph in [*HOP_GRAPHS, "complete"]]
    + [("exact", [(n, k) for n in (6, 7, 22, 25, 30, 59, 91, 130) for k in (1, 2, 4)])],
)
def test_a_schedule_equals_the_reference(topology, graph, sizes):
    for nodes, peers in sizes:
        printed = topology(graph, nodes, peers)
        expected = reference.schedule({"graph": graph, "peers": peers}, nodes)
        np.testing.assert_allclose(matrices_of(printed), expected, err_msg=f"{nodes}, {peers}")
        assert printed["contraction"] == pytest.approx(reference.contraction(expected), abs=1e-11)
        assert printed["passive"] == (list(range(0, nodes, 2)) if "bipartite" in graph else [])


def test_schedules_equal_the_conformance_cases(topology, shared):
    for case in read_cases(shared / "conformance/topologies.jsonl"):
        nodes, hops = case["nodes"], case.pop("hops")
        printed = topology(case["graph"], nodes, case["peers"])
        assert {field: printed[field] for field in case} == case
        expected = [reference.share_matrix(reference.edges_of_hops(h, nodes), nodes) for h in hops]
        np.testing.assert_allclose(matrices_of(printed), expected, err_msg=str(case))
        assert sum(len(entry["edges"]) for entry in printed["rounds"]) == np.count_nonzero(expected)


@pytest.mark.parametrize("graph", [*HOP_GRAPHS, "exact", "complete"])
def test_the_largest_graphs_get_a_short_answer(rumor, graph):
    text = rumor("topology", "--graph", graph, "--nodes", 65536).stdout
    assert 0 <= float(re.search(r"Contraction +(\S+)", text)[1]) < 1
    assert len(text.splitlines()) < 60


def test_too_many_edges_are_left_out_of_json_and_refused_as_a_drawing(rumor):
    flags = ["topology", "--graph", "complete", "--nodes", 65536]
    done = rumor(*flags, "--json")
    printed = json.loads(done.stdout)
    assert (printed["rounds"], printed["edges"]) == ([], 65536 * 65535)
    assert "left out" in done.stderr
    assert "at most" in rumor(*flags, "--dot", expect=2).stderr


def test_a_drawing_has_every_edge(rumor):
    text = rumor("topology", "--graph", "exact", "--nodes", 3, "--dot").stdout
    assert text.startswith('digraph "exact" {') and text.endswith("}\n")
    drawn = re.findall(r'(\d) -> (\d) \[label="round (\d): ([\d.]+)"', text)
    assert len(drawn) == 6 and ("2", "0", "1", "0.667") in drawn


def test_printed_rounds_come_back_as_a_custom_graph(rumor, topology, tmp_path):
    printed = topology("exponential", 7)
    path = tmp_path / "graph.json"
    path.write_bytes(json.dumps(printed, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    custom = json.loads(rumor("topology", "--rounds", path, "--json").stdout)
    assert custom == printed | {"graph": "custom", "contraction": pytest.approx(0.125)}


def test_an_irregular_graph_has_the_contraction_of_its_matrix(rumor, tmp_path):
    (tmp_path / "star.json").write_text(json.dumps(STAR))
    printed = json.loads(rumor("topology", "--rounds", "star.json", "--json").stdout)
    assert printed["rounds"] == STAR["rounds"] and not printed["regular"]
    assert printed["contraction"] == pytest.approx(reference.contraction(matrices_of(STAR)))


def test_grids_equal_the_conformance_cases(rumor, shared):
    for case in read_cases(shared / "conformance/grids.jsonl"):
        flags = ["--axes", ",".join(case["axes"]), "--dims", ",".join(map(str, case["dims"]))]
        printed = json.loads(rumor("grid", *flags, "--json").stdout)
        assert printed["ranks"] == [
            {"rank": rank, "coord": coord, "label": label}
            for rank, (coord, label) in enumerate(zip(case["coords"], case["labels"], strict=True))
        ]
        assert printed["groups"] == [
            {"axis": axis, "lists": [{"ranks": ranks} for ranks in case["groups"][axis]]}
            for axis in case["axes"]
        ]


def test_a_grid_is_printed_as_a_table_or_as_json(rumor):
    text = rumor("grid", "--axes", "data, modèle", "--dims", "2, 3").stdout
    assert re.search(r"^ +4 +1 +1 +modèle_01$", text, re.MULTILINE)
    assert "Groups along data: {0, 3} {1, 4} {2, 5}" in text
    dealt = json.loads(rumor("grid", "--axes", "pipe,data", "--workers", 12, "--json").stdout)
    assert dealt["ranks"][-1] == {"rank": 11, "coord": [5, 1], "label": ""}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("topology --graph exponental --nodes 4", "did you mean 'exponential'"),
        ("topology --graph ring", "--nodes"),
        ("topology --nodes 65537", "1 to 65536 nodes"),
        ("topology --nodes 4 --peers 4", "at most 3"),
        ("topology --nodes 4 --peers 0", "at least 1"),
        ("topology --graph bipartite-linear --nodes 5", "even number"),
        ("topology --nodes 4 --json --dot", "either"),
        ("topology --graph custom --nodes 4", "--rounds FILE"),
        ("topology --rounds absent.json", "absent.json"),
        ("topology --rounds star.json --nodes 4", "from node 0 to node 3"),
        ("grid --axes a,b", "--dims"),
        ("grid --axes a,b --dims 2", "one size for each axis"),
        ("grid --axes a,b --dims 2,x", "'x' is not a whole number"),
        ("grid --axes a,b --dims 2,0", "size 0"),
        ("grid --axes a,a --dims 2,2", "repeated"),
        ("grid --axes a\udcff --dims 2", "not UTF-8"),
        ("grid --axes a,b --dims 65536,65536", "product"),
        ("grid --axes a,b --dims 65536,2", "at most 65536"),
    ],
)
def test_bad_usage_is_refused_with_the_reason(rumor, tmp_path, command, words):
    (tmp_path / "star.json").write_text(json.dumps(STAR))
    done = rumor(*command.split(), expect=2)
    assert words in done.stderr and not done.stdout
