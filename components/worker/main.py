"""The process that torchrun starts. It serves commands until its connection closes."""

import os
import queue
import socket
import threading
import traceback
from typing import TextIO


def _read_commands(connection: TextIO, commands: queue.SimpleQueue[str]) -> None:
    try:
        for line in connection:
            commands.put(line)
    finally:
        # The parent is gone. The store is safe at any instant, so there is nothing to finish.
        os._exit(0)


def main() -> None:
    connection = socket.create_connection(("127.0.0.1", int(os.environ["RLSCALE_WORKER_PORT"])))
    connection.sendall(f"{os.environ.pop('RLSCALE_WORKER_SECRET')}\n".encode())
    commands: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(connection.makefile(encoding="utf-8"), commands), daemon=True).start()

    # Imported only now, so that the watch above covers these slow seconds too.
    from rlscale.components.training.team import Team
    from rlscale.components.worker.protocol import COMMANDS, Reply
    from rlscale.components.worker.service import Service

    def send(reply: Reply) -> None:
        connection.sendall(f"{reply.model_dump_json()}\n".encode())

    service = Service(
        lambda progress: send(Reply(progress=progress)), Team.join(os.environ["RLSCALE_WORKER_RENDEZVOUS"])
    )
    while True:
        try:
            service.serve(COMMANDS.validate_json(commands.get()))
            send(Reply())
        except Exception as error:
            traceback.print_exc()
            send(Reply.of_error(error))


if __name__ == "__main__":
    main()
