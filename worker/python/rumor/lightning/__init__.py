"""Rumor under Lightning: `Trainer(strategy=RumorStrategy())`."""

from rumor.lightning.strategy import RumorStrategy

__all__ = ["RumorStrategy"]
