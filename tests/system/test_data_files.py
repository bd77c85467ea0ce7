"""Data files as NumPy really writes them, through a whole run."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest


def save_idx(path, array):
    code = {"f": 0x0D, "i": 0x0C}[array.dtype.kind]
    header = bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(f">{array.dtype.kind}4").tobytes()))


def test_the_stored_form_does_not_change_the_model(small_job, run_job):
    def train(name, save_x=np.save, save_y=np.save):
        job = small_job(name=name, workers=1, steps=10)
        for field, save in (("x", save_x), ("y", save_y)):
            path = Path(job["data"]["train"][field])
            save(path, np.load(path))
        run_job(job)
        return Path(job["output"], "model.safetensors").read_bytes()

    plain = train("plain")
    assert plain == train("idx", save_idx, save_idx)
    assert plain == train(
        "fortran",
        lambda path, x: np.save(path, np.asfortranarray(x.reshape(-1, 3, 4).astype(">f8"))),
        lambda path, y: np.save(path, y.astype(np.uint16)[:, None]),
    )


@pytest.mark.parametrize(
    ("split", "field", "spoil", "words"),
    [
        ("train", "x", lambda x: np.where(x == x[7, 2], np.nan, x), "value 2 of sample 7 is NaN"),
        ("train", "y", lambda y: y + 1, "has the label 4"),
        ("train", "y", lambda y: y[:-1], "has 511"),
        ("test", "x", lambda x: x[:, 1:], "has 11 values a sample"),
    ],
)
def test_a_bad_file_fails_the_job_by_name(small_job, rumor, tmp_path, split, field, spoil, words):
    job = small_job()
    path = job["data"][split][field]
    np.save(path, spoil(np.load(path)))
    (tmp_path / "job.json").write_text(json.dumps(job))
    log = rumor("run", "job.json", expect=1).stderr
    assert path in log
    assert words in log
