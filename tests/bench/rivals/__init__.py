"""Trains one PyTorch task with Rumor and with its peers, in the same loop on the same samples."""

import torch

# One thread a worker for all, and no thread pool in a process that forks.
torch.set_num_threads(1)
