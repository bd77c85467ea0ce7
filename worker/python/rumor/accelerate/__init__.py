"""Hugging Face's Accelerate in a job. Import it before anything makes an Accelerator."""

from rumor.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]
