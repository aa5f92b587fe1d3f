"""The HTTP routes. Those that change anything need the token."""

from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tierd import __version__
from tierd.config import Settings
from tierd.pool.accounts import Account
from tierd.pool.pool import Pool
from tierd.serve import access
from tierd.status import JobStatus, Status, Tiers


class _KnownHostsOnly:
    def __init__(self, app: ASGIApp, hosts: access.Hosts) -> None:
        self._app, self._hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not self._hosts.allow(Headers(scope=scope).get("host", "")):
            app = JSONResponse({"detail": "Unknown Host. The daemon's --allow-host adds a name."}, 400)
        await app(scope, receive, send)


def make_app(pool: Pool, settings: Settings, url: str) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="tierd", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(_KnownHostsOnly, hosts=access.Hosts(settings))

    def account_of(job_id: str) -> Account:
        for account in pool.accounts:
            if account.hello.id == job_id:
                return account
        raise HTTPException(404, "No such job. /v1/jobs lists the running ones.")

    # The routes are coroutines so that they run on the loop that owns the pool.
    async def check_token(authorization: Annotated[str, Header()] = "") -> None:
        if settings.token is None:
            raise HTTPException(403, "This daemon has no --token-file, so HTTP changes nothing.")
        if not access.has_token(authorization, settings.token):
            raise HTTPException(401, "Send `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/status")
    async def status() -> Status:
        return pool.status(url)

    @app.get("/v1/tiers")
    async def tiers() -> Tiers:
        return pool.status(url).tiers

    @app.get("/v1/jobs")
    async def jobs() -> tuple[JobStatus, ...]:
        return pool.jobs()

    @app.get("/v1/jobs/{job_id}")
    async def job(job_id: str) -> JobStatus:
        return account_of(job_id).status()

    @app.post("/v1/jobs/{job_id}/suspend", dependencies=[Depends(check_token)])
    async def suspend(job_id: str) -> JobStatus:
        return pool.suspend(account_of(job_id), True)

    @app.post("/v1/jobs/{job_id}/resume", dependencies=[Depends(check_token)])
    async def resume(job_id: str) -> JobStatus:
        return pool.suspend(account_of(job_id), False)

    return app
