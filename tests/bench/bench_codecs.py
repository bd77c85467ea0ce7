"""Each codec on each wire, against the bandwidth of a copy on the same device."""

from collections import defaultdict

from support import bench
from support.processes import BUILD, Processes

NO_DEVICE = 3
COPY_BYTES = 8
TARGET = 0.7
CODED = {"int8", "int4"}

Table = dict[str, dict[str, bench.Figure]]


def measure(processes: Processes, device: str, values: int, repeats: int) -> tuple[Table, Table]:
    """By codec and wire: its share of a copy's bandwidth, and its time over the copy's. Both are
    empty without such a device."""
    helper = processes.start([BUILD / "tests/bench/bench_codecs", device, values, repeats])
    code = helper.wait(timeout=600)
    if code not in (0, NO_DEVICE):
        raise RuntimeError(helper.stderr)
    taken = defaultdict(list)
    for line in helper.stdout.splitlines():
        codec, wire, moved, seconds, copying = line.split("\t")
        taken[codec, wire, float(moved)].append(float(seconds) / float(copying))
    shares: Table = defaultdict(dict)
    times: Table = defaultdict(dict)
    for (codec, wire, size), ratios in taken.items():
        shares[codec][wire] = bench.Figure([size / COPY_BYTES / ratio for ratio in ratios])
        times[codec][wire] = bench.Figure(ratios)
    return shares, times


def report(where: str, values: int, shares: Table, times: Table) -> None:
    wires = list(next(iter(shares.values())))
    bench.print_table(
        f"Codecs on {values / 1e6:.3g}M values, {where}: the bytes that each reads and writes a "
        "second, over those of a copy",
        ["Codec", *wires, "Target for int8 and int4", "Time on int8, over a copy of the floats"],
        [
            [
                codec,
                *(by_wire.get(wire, "") for wire in wires),
                bench.at_least(
                    min(by_wire[wire].median for wire in by_wire.keys() & CODED), TARGET
                ),
                times[codec]["int8"].median,
            ]
            for codec, by_wire in shares.items()
        ],
    )


def main() -> None:
    quick = bench.is_quick(__doc__)
    # So large that memcpy writes past the cache, which is its fastest way.
    runs = [("cpu", "on one CPU thread", 60_000_000), ("cuda", "on a GPU", 124_000_000)]
    with bench.scratch() as processes:
        for device, where, size in runs:
            values = 1 << 14 if quick else size
            shares, times = measure(processes, device, values, 1 if quick else 3)
            if shares:
                report(where, values, shares, times)
            else:
                print(f"\nCodecs {where}: skipped, since there is none.")


if __name__ == "__main__":
    main()
