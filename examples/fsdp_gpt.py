"""The GPT of gpt.py under FSDP2. The two versions of this script differ in three lines.

torchrun --nproc-per-node 4 examples/fsdp_gpt_stock.py
rumor run -n 4 --shards 2 -- python examples/fsdp_gpt.py
"""

import os

import torch
import torch.distributed as dist
from gpt import GPT, Text, parse_arguments, validation_loss, warmup_cosine
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rumor.torch as rt


def main() -> None:
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = rt.mesh()
    is_first = os.environ.get("RANK", "0") == "0"
    text = Text(args.text, args.context)
    data = TensorDataset(text.train)
    loader = DataLoader(data, args.batch, sampler=DistributedSampler(data))

    torch.manual_seed(0)
    model = GPT(len(text.alphabet), args.context, args.width, args.layers)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: warmup_cosine(t, args.steps))

    for step, (samples,) in rt.steps(model, optimizer, args.steps, loader, state={"lr": schedule}):
        loss = model(samples.to(device))
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if is_first and step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    final_loss = validation_loss(model, text)
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if is_first:
        print(f"validation loss {final_loss:.4f}")
        if args.save:
            torch.save(weights, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
