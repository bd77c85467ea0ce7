"""Trains one PyTorch task with Rumor and with its peers, in the same loop on the same samples."""

import os

# torchft's set-up warns of every rank's missing host name.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch

# A process that has started CUDA cannot fork ranks that use it, and imports ask about GPUs too.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# One thread a worker for all, and no thread pool in a process that forks.
torch.set_num_threads(1)
