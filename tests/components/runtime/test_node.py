import json
import signal
import socket
import struct
from contextlib import ExitStack

import pytest

from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.runtime.node import launch_here


def test_ctrl_c_in_the_middle_of_a_ranks_message_loses_none_of_it():
    with ExitStack() as resources:
        [node] = launch_here(Hardware(device="cpu"), resources, print)
        slow_rank = resources.enter_context(socket.socket(socket.AF_UNIX))
        slow_rank.connect(node._listener.getsockname())
        message = json.dumps("step 1 is stored").encode()
        slow_rank.sendall(struct.pack("!i", len(message)))
        resources.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler))
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            while True:
                assert node.receive(0.1) == []
        slow_rank.sendall(message)
        assert node.receive(60) == ["step 1 is stored"]
