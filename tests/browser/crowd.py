"""Many workers that only talk. Their calls go out in bursts, to meet the roll call's deadline."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

from support.processes import TIMEOUT
from support.protocol import Talker


def encode(talker, method, fields, token):
    body = {"identity": talker.identity, **fields}
    if method != "Declare":
        talker.standing["sequence"] += 1
        body["standing"] = talker.standing
    text = json.dumps(body)
    return (
        f"POST /rumor.v1.Coordinator/{method} HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
    ).encode()


class Crowd:
    """The job `talk`, in its first epoch."""

    def __init__(self, coordinator, workers):
        self.coordinator = coordinator
        fields = {"sync": {"algorithm": "gossip"}, "timeouts": {"leaseSeconds": 3600}}
        # A caller that hangs up at once is known only by its token.
        self.token = coordinator.create({"name": "talk", "workers": workers, **fields})["token"]
        self.talkers = [Talker(coordinator, "talk", rank) for rank in range(workers)]
        job_id = self.talkers[0].join()["jobId"]
        for talker in self.talkers:
            talker.identity["jobId"] = job_id
        self.call("Join", lambda rank: {"rank": rank, "host": f"n{rank // 8}", "backends": ["cpu"]})
        self.call("Declare", lambda _: {"layout": {}})
        self._stand(activity="ACTIVITY_TRAINING")
        self._answer_roll_call(1)
        # Entering is a long poll, so only the last one waits for its answer.
        for talker in self.talkers[:-1]:
            with self._connect() as connection:
                connection.sendall(
                    encode(talker, "EnterEpoch", {"epoch": 1, "address": "crowd"}, self.token)
                )
        self.talkers[-1].enter(1)
        self._stand(holding=True, upEpoch=1, doneEpoch=1, mixedEpoch=1)

    def _connect(self):
        return socket.create_connection(("127.0.0.1", self.coordinator.port), TIMEOUT)

    def call(self, method, fields_of_rank):
        """Each worker calls a method that is answered at once, all on one connection."""
        requests = [
            encode(each, method, fields_of_rank(each.rank), self.token) for each in self.talkers
        ]
        requests.append(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        with self._connect() as connection, ThreadPoolExecutor(1) as pool:
            pool.submit(connection.sendall, b"".join(requests))
            with connection.makefile("rb") as stream:
                answers = stream.read()
        assert answers.count(b"HTTP/1.1 200 ") == len(requests), answers[-1500:]

    def _stand(self, **standing):
        for talker in self.talkers:
            talker.standing |= standing
        self.call("Report", lambda _: {})

    def _answer_roll_call(self, epoch):
        self.coordinator.wait_for("talk", lambda job: job["epoch"] == epoch, f"epoch {epoch}")
        self._stand(seenEpoch=epoch)

    def lose(self, rank, reason):
        """Once only: that rank leaves, and the second epoch opens."""
        self.talkers.pop(rank).call("Leave", reason=reason)
        self._answer_roll_call(2)

    def report(self, pace_of_rank, figures_of_rank=lambda _: {}):
        """Two heartbeats that show each rank's (steps a second, share of waiting)."""

        def beat(rank, seconds):
            rate, wait = pace_of_rank(rank)
            totals = {"seconds": seconds, "steps": rate * seconds, "waitSeconds": wait * seconds}
            return {"knownVersion": 0, "metrics": {"epoch": 1, **totals, **figures_of_rank(rank)}}

        for _ in range(2):
            seconds = 10 * self.talkers[0].standing["sequence"]
            self.call("Heartbeat", lambda rank, seconds=seconds: beat(rank, seconds))
