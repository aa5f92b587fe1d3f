"""The conversation with one peer of the socket: each request gets one reply, in order."""

import asyncio
import logging
import os
import pwd
import socket
import struct

from tierd import protocol
from tierd.errors import DaemonError, TierdError
from tierd.pool.pool import Account, Pool
from tierd.serve.plans import Plans

log = logging.getLogger("tierd")
_CREDENTIALS = struct.Struct("iII")


class Peer:
    def __init__(self, connection: socket.socket, pool: Pool, plans: Plans, url: str) -> None:
        self._socket, self._pool, self._plans, self._url = connection, pool, plans, url
        self._account: Account | None = None

    async def serve(self) -> None:
        """Only a closed socket ends a job: an idle job is not a dead one."""
        try:
            while True:
                try:
                    length = protocol.body_length(await self._receive(protocol.HEADER.size))
                except DaemonError as error:  # The next frame cannot be found.
                    await self._send(protocol.Refused(str(error)))
                    return
                try:
                    await self._answer(protocol.decode(await self._receive(length)))
                except TierdError as error:
                    await self._send(protocol.Refused(str(error)))
        except ConnectionError:
            pass
        except Exception:
            log.exception("A request failed, and its connection is closed.")
        finally:
            if self._account:
                self._pool.dismiss(self._account)
                log.info("Job %r left.", self._account.status.name)
            self._socket.close()

    async def _answer(self, request: protocol.Request | protocol.Reply) -> None:
        pool, account = self._pool, self._account
        match request:
            case protocol.StatusRequest():
                await self._send(protocol.StatusReply(pool.status(self._url)))
            case protocol.Hello() if account is None:
                self._account, welcome = pool.admit(request, *self._identity())
                log.info("Job %r joined.", request.name)
                await self._send(welcome)
            case protocol.LeaseRequest() if account:
                lease = protocol.Lease(pool.grant(account, request.place, request.nbytes))
                await self._send(lease, pool.open_lease(request.place) if request.wants_file else None)
            case protocol.Report() if account:
                pool.note(account, request)
                await self._send(protocol.Noted())
            case protocol.PlanRequest() if account:
                planned = await self._plans.make(account.status.user, request)
                if request.is_shown:
                    account.trace = request.task.trace
                await self._send(planned)
            case protocol.RecallRequest() if account:
                await self._send(await self._plans.recall(account.status.user, request))
            case protocol.Traced() if account:
                account.trace = request.trace
                await self._send(protocol.Noted())
            case protocol.TraceRequest():
                if (trace := pool.find(request.job).trace) is None:
                    raise DaemonError(
                        f"The job {request.job!r} has no trace yet. Wait for its first step to end."
                    )
                await self._send(protocol.Traced(trace))
            case _:
                raise DaemonError(f"A {request.type} message is out of place. A job says hello first, once.")

    def _identity(self) -> tuple[str, int]:
        raw = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(raw)
        try:
            return pwd.getpwuid(uid).pw_name, pid
        except KeyError:
            return str(uid), pid

    async def _receive(self, nbytes: int) -> bytes:
        data = bytearray()
        while len(data) < nbytes:
            part = await asyncio.get_running_loop().sock_recv(self._socket, min(nbytes - len(data), 1 << 20))
            if not part:
                raise ConnectionError
            data += part
        return bytes(data)

    async def _send(self, reply: protocol.Reply, descriptor: int | None = None) -> None:
        """Closes `descriptor`: the job's copy must be the only one."""
        frame = protocol.encode(reply)
        if descriptor is not None:
            try:  # A job reads each reply before it asks again, so the socket has room.
                frame = frame[socket.send_fds(self._socket, [frame], [descriptor]) :]
            finally:
                os.close(descriptor)
        if frame:
            await asyncio.get_running_loop().sock_sendall(self._socket, frame)
