"""The check of `make lint` that keeps includes going downward."""

import pytest

from support.processes import ROOT


@pytest.mark.parametrize(
    ("source", "header", "complaint"),
    [
        ("worker/method/a.c", "worker/method/b.h", None),
        ("worker/method/a.c", "worker/channel/channel.h", None),
        ("worker/method/a.c", "common/error.h", None),
        ("worker/channel/a.c", "worker/method/method.h", "may not include"),
        ("worker/method/a.c", "worker/recovery/recovery.h", "may not include"),
        ("worker/session/a.c", "coordinator/plan/plan.h", "may not include"),
        ("common/a.c", "worker/backend/device.h", "may not include"),
        ("worker/session/a.c", "worker/recovery/internal.h", "is private"),
        ("worker/stray/a.c", "common/error.h", "is in no layer"),
    ],
)
def test_an_include_may_only_go_down(processes, tmp_path, source, header, complaint):
    (tmp_path / source).parent.mkdir(parents=True)
    (tmp_path / source).write_text(f'#include "{header}"\n')
    check = processes.run([ROOT / "mk/check-layers", source], expect=1 if complaint else 0)
    assert (complaint in check.stdout) if complaint else not check.stdout
