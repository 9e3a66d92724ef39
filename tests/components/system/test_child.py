"""Talking to a child process."""

import pickle
import socket
import struct
from contextlib import closing

import pytest

from rlscale.components.system.child import Channel, ServingChild, free_port

ECHO = """
import os
from rlscale.components.system.child import channel_to_parent

channel = channel_to_parent()
for request in channel:
    print("noise", flush=True)
    if request == "die":
        os._exit(1)
    channel.send(request)
"""


def test_a_child_that_prints_answers_until_it_dies(tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(ServingChild("echo")) as child:
        for request in ({"text": "two\nlines \ud800"}, ["x" * 3_000_000]):
            assert child.channel.ask(request, float("inf")) == request
        with pytest.raises(EOFError):
            child.channel.ask("die", 600)


def framed(body):
    return struct.pack("!i", len(body)) + body


@pytest.mark.parametrize(
    ("request_size", "reply", "error"),
    [
        (1, b"", TimeoutError),
        (1, framed(b'"cut short"')[:-3], TimeoutError),
        # The request is more than the socket holds, and is never read.
        (10**7, framed(b"1"), TimeoutError),
        (1, framed(pickle.dumps("reply")), EOFError),
    ],
    ids=["silent", "half a reply", "not reading", "a pickle"],
)
def test_only_a_whole_json_reply_is_taken(request_size, reply, error):
    ours, theirs = socket.socketpair()
    with Channel(ours) as channel, theirs, pytest.raises(error):
        theirs.sendall(reply)
        channel.ask("x" * request_size, 0.01)


def test_a_free_port_is_not_dealt_again_and_a_server_can_take_it():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports[-1])).close()
