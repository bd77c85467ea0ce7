"""The GPU's parts of three benchmarks, cut to fit a stage."""

import argparse
from dataclasses import replace


def fused(rehearse: bool) -> None:
    import bench_optimizer
    from support import bench

    sizes = bench_optimizer.gpt2_sizes(4 if rehearse else 768)
    with bench.scratch() as processes:
        for device in ["cuda"] + ["cpu"] * rehearse:
            figures = bench_optimizer.measure(processes, device, 1, sizes, 1 if rehearse else 3)
            if not figures:
                raise RuntimeError(f"Rumor cannot use {device}")
            bench_optimizer.report(device, sizes, f"on {device}", figures)
            if "torch" not in figures and not rehearse:
                raise RuntimeError("PyTorch sees no GPU")


def codecs(rehearse: bool) -> None:
    import bench_codecs
    from support import bench

    values = 1 << 12 if rehearse else 124_000_000
    with bench.scratch() as processes:
        shares, times = bench_codecs.measure(processes, "cuda", values, 1 if rehearse else 3)
    if not shares:
        raise RuntimeError("Rumor cannot use cuda")
    bench_codecs.report("on cuda", values, shares, times)


def ranks(seconds: float, rehearse: bool) -> None:
    import bench_one_gpu

    if not rehearse and not bench_one_gpu.keep_one_gpu():
        raise RuntimeError("PyTorch sees no GPU")
    task = bench_one_gpu.make_task("cpu", 1, 6) if rehearse else bench_one_gpu.make_task()
    # One method that hangs leaves time for the others.
    bench_one_gpu.compare(replace(task, timeout_seconds=seconds / 3), times=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["fused", "codecs", "ranks"])
    parser.add_argument("seconds", type=float, help="the stage's limit")
    parser.add_argument("--rehearse", action="store_true", help="small, with PyTorch on the CPU")
    arguments = parser.parse_args()
    if arguments.what == "fused":
        fused(arguments.rehearse)
    elif arguments.what == "codecs":
        codecs(arguments.rehearse)
    else:
        ranks(arguments.seconds, arguments.rehearse)
