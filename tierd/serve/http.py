"""The HTTP routes. All of them only read."""

from fastapi import FastAPI, HTTPException

from tierd import __version__
from tierd.pool.pool import Pool
from tierd.status import JobStatus, Status, Tiers


def make_app(pool: Pool, url: str) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="tierd", version=__version__, docs_url=None, redoc_url=None)

    # The routes are coroutines so that they run on the loop that owns the pool.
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
        for found in pool.jobs():
            if found.id == job_id:
                return found
        raise HTTPException(404, "No such job. /v1/jobs lists the running ones.")

    return app
