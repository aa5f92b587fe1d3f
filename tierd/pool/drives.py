"""One drive of the pool: its capacity, its speed, and the bytes written to it."""

import asyncio
import shutil
from dataclasses import replace
from pathlib import Path

from tierd.config import DriveSetting
from tierd.drive import disks, probe
from tierd.pool.records import DriveRecord, RecordFile

_DEFAULT_SHARE = 0.9
"""Of the free space, for a drive whose size is not given."""


class Drive:
    def __init__(self, path: Path, capacity_bytes: int, record: DriveRecord, file: RecordFile) -> None:
        self.path = path
        self.capacity_bytes = capacity_bytes
        self.unsaved_bytes = 0
        """Written since the record was last saved."""
        self._record, self._file = record, file

    @staticmethod
    async def open(setting: DriveSetting, records: Path) -> "Drive":
        """Check the folder, and measure it unless its record already says how fast it is."""
        path = setting.path
        disks.check_drive(path)
        free_bytes = shutil.disk_usage(path).free
        capacity = int(_DEFAULT_SHARE * free_bytes)
        if setting.capacity_bytes is not None:
            capacity = min(setting.capacity_bytes, free_bytes)

        file = RecordFile(records, path)
        record, device = await file.load(), path.stat().st_dev
        if record is None or record.device != device:
            speed = await asyncio.to_thread(probe.measure, path, free_bytes // 2)
            record = DriveRecord(str(path), device, speed, record.written_bytes if record else 0)
            await file.save(record)
        return Drive(path, capacity, record, file)

    @property
    def speed(self) -> probe.Speed:
        return self._record.speed

    @property
    def written_bytes(self) -> int:
        return self._record.written_bytes + self.unsaved_bytes

    async def save(self) -> None:
        if self.unsaved_bytes:
            stored = await self._file.load() or self._record  # Another daemon may use the same folder.
            self._record = replace(self._record, written_bytes=stored.written_bytes + self.unsaved_bytes)
            self.unsaved_bytes = 0
            await self._file.save(self._record)
