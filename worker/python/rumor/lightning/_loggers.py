"""Loggers whose files go on when another worker takes over the writing."""

import csv

from rumor.lightning._framework import Trainer, pl

_WITH_FOLDERS = (pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger)


class _AppendingWriter(pl.loggers.csv_logs.ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Lightning's own deletes the metrics that it finds."""
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])


def versions(trainer: Trainer) -> list[int | str]:
    """Each worker would pick the next free one."""
    return [each.version for each in trainer.loggers if isinstance(each, _WITH_FOLDERS)]


def set_versions(trainer: Trainer, given: list[int | str]) -> None:
    loggers = (each for each in trainer.loggers if isinstance(each, _WITH_FOLDERS))
    for logger, version in zip(loggers, given, strict=False):
        logger._version = version


def take_over(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, pl.loggers.CSVLogger):
            logger._experiment = _AppendingWriter(logger.log_dir)
