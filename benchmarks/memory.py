"""A process's memory, on Linux."""

from pathlib import Path


def _status_mb(field: str, pid: int | str = "self") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def resident_mb(pid: int | str = "self") -> float:
    return _status_mb("VmRSS", pid)


def peak_mb() -> float:
    """Unlike `getrusage`, this leaves out what the parent process held when it started this one."""
    return _status_mb("VmHWM")
