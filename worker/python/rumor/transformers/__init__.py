"""Hugging Face's Trainer in a job. Import it before anything makes TrainingArguments."""

from rumor.transformers._trainer import Trainer, adapt

__all__ = ["Trainer", "adapt"]
