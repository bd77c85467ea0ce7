"""A declared model's operators, forward and backward, beside the same kernels of PyTorch."""

import torch

from support import bench
from support.processes import BUILD

aten = torch.ops.aten


def torch_operators(device, rows, features):
    """Called without autograd, so that its bookkeeping does not count against PyTorch."""
    x, dy = 4 * torch.rand(2, rows, features, device=device) - 2
    weight = torch.rand(features, features, device=device)
    bias = weight[0]
    labels = torch.zeros(rows, dtype=torch.long, device=device)
    one = torch.ones((), device=device)

    def layernorm():
        _, mean, inverse = aten.native_layer_norm(x, [features], bias, bias, 1e-5)
        aten.native_layer_norm_backward(dy, x, [features], mean, inverse, bias, bias, [True] * 3)

    def cross_entropy():
        scores = x.log_softmax(1)
        _, total = aten.nll_loss_forward(scores, labels, None, 1, -100)
        gradient = aten.nll_loss_backward(one, scores, labels, None, 1, -100, total)
        aten._log_softmax_backward_data(gradient, scores, 1, x.dtype)

    return {
        "linear": lambda: (bias.addmm(x, weight.T), dy @ weight, dy.T @ x, dy.sum(0)),
        "relu": lambda: aten.threshold_backward(dy, x.relu(), 0),
        "tanh": lambda: aten.tanh_backward(dy, x.tanh()),
        "gelu": lambda: (aten.gelu(x), aten.gelu_backward(dy, x)),
        "layernorm": layernorm,
        "cross-entropy": cross_entropy,
        "mse": lambda: (aten.mse_loss(x, dy), aten.mse_loss_backward(one, x, dy, 1)),
    }


def time_torch(operator, device, calls):
    def run(times):
        for _ in range(times):
            operator()
        torch.get_device_module(device).synchronize()

    run(1)
    return bench.seconds(lambda: run(calls)) / calls


def compare(processes, device, rows, features, calls, repeats):
    operators = torch_operators(device, rows, features)
    ours = {name: [] for name in operators}
    theirs = {name: [] for name in operators}
    for _ in range(repeats):
        command = [BUILD / "tests/bench/bench_kernels", device, rows, features, calls]
        for name, seconds in map(str.split, processes.run(command).stdout.splitlines()):
            ours[name].append(1e6 * float(seconds))
            theirs[name].append(1e6 * time_torch(operators[name], device, calls))
    figures = {name: (bench.Figure(ours[name]), bench.Figure(theirs[name])) for name in operators}
    bench.print_table(
        f"Operators on {rows} rows of {features} features, both ways ({device}, 1 thread)",
        ["Operator", "Rumor, µs", "PyTorch, µs", "Rumor / PyTorch"],
        [[name, a, b, a / b] for name, (a, b) in figures.items()],
    )


def main():
    calls, repeats = (3, 2) if bench.is_quick(__doc__) else (30, 7)
    torch.set_num_threads(1)
    with bench.scratch() as processes:
        compare(processes, "cpu", 256, 512, calls, repeats)
        if torch.cuda.is_available() and (BUILD / "lib/librumor-cuda.so").exists():
            compare(processes, "cuda", 8192, 4096, calls, repeats)


if __name__ == "__main__":
    main()
