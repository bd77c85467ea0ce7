"""Sending a log in a launcher's place."""

import base64

from support.cluster import Coordinator, Json, Response
from support.protocol import RELEASE


def send_log(coordinator: Coordinator, job: str, process: int, **fields: Json) -> Response:
    texts = {
        name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
        for name, value in fields.items()
    }
    identity = {"job": job, "release": RELEASE}
    body = {"identity": identity, "processId": str(process), "host": "box", "pid": 7, **texts}
    return coordinator.request("POST", "/rumor.v1.Coordinator/SendLog", body)
