"""What somebody who listens on a site's link gets to see."""

import contextlib
import mmap
import socket
import struct
from collections import defaultdict

from support.sites import Host, Sites

_ALL_PROTOCOLS = 0x0003
_SOL_PACKET, _PACKET_RX_RING, _PACKET_STATISTICS = 263, 5, 6
_SLOT_BYTES, _SLOTS, _BLOCK_BYTES = 2048, 16384, 1 << 16
_SYN = 0x02

# The addresses and ports of one direction of a connection, from and to.
Flow = tuple[str, int, str, int]


class Capture(contextlib.AbstractContextManager["Capture"]):
    """Every frame between `host`'s site and the internet, from now until it is left."""

    def __init__(self, sites: Sites, host: Host) -> None:
        self.frames: list[bytes] = []
        self.missed = 0  # frames that did not fit
        self._socket = sites.internet.open_socket(socket.AF_PACKET, socket.SOCK_RAW)
        # The kernel keeps them all in a ring, so none is lost while this process stands still.
        blocks = _SLOT_BYTES * _SLOTS // _BLOCK_BYTES
        ring = struct.pack("4I", _BLOCK_BYTES, blocks, _SLOT_BYTES, _SLOTS)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_RX_RING, ring)
        self._socket.bind((host.port_name, _ALL_PROTOCOLS))

    def __exit__(self, *failure: object) -> None:
        with self._socket, mmap.mmap(self._socket.fileno(), _SLOT_BYTES * _SLOTS) as ring:
            counts = self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8)
            self.missed = struct.unpack("II", counts)[1]
            for slot in range(0, len(ring), _SLOT_BYTES):
                is_filled, length, kept, start = struct.unpack_from("LIIH", ring, slot)
                if is_filled:
                    self.frames.append(ring[slot + start : slot + start + kept])
                    self.missed += kept < length

    def streams(self) -> dict[Flow, bytes]:
        """What each direction of each TCP connection carried, put in order, up to any gap."""
        starts: dict[Flow, int] = {}
        segments: dict[Flow, list[tuple[int, bytes]]] = defaultdict(list)
        for frame in self.frames:
            if frame[12:14] != b"\x08\x00" or frame[23] != socket.IPPROTO_TCP:
                continue
            packet = frame[14 : 14 + int.from_bytes(frame[16:18], "big")]
            tcp = packet[4 * (packet[0] & 15) :]
            source, sink, number = struct.unpack_from("!HHI", tcp)
            flow = (socket.inet_ntoa(packet[12:16]), source, socket.inet_ntoa(packet[16:20]), sink)
            if tcp[13] & _SYN:
                starts[flow] = number + 1
            elif flow in starts and (data := tcp[4 * (tcp[12] >> 4) :]):
                segments[flow].append(((number - starts[flow]) % 2**32, data))
        return {flow: _assemble(parts) for flow, parts in segments.items()}

    def holds(self, needles: list[bytes]) -> list[bytes]:
        """Those that are in a frame, or across several of a connection."""
        seen = b"".join([*self.frames, *self.streams().values()])
        return [needle for needle in needles if needle in seen]


def _assemble(segments: list[tuple[int, bytes]]) -> bytes:
    stream = bytearray()
    for offset, data in sorted(segments):
        if offset <= len(stream):
            stream += data[len(stream) - offset :]
    return bytes(stream)


def is_tls(stream: bytes) -> bool:
    """Whether it is a hello in the clear, and then nothing but encrypted records."""
    kinds, at = [], 0
    while at + 5 <= len(stream):
        kind, major, _, length = struct.unpack_from("!BBBH", stream, at)
        kinds.append(kind if major == 3 else None)
        at += 5 + length
    change_cipher_spec, handshake, application_data = 20, 22, 23
    return kinds[:1] == [handshake] and set(kinds[1:]) <= {change_cipher_spec, application_data}
