"""The demo's app: python -m ridealong.demo.ledger FOLDER AUTHOR

It commits rows to SQLite until SIGTERM, and prints each one's number and time once committed.
"""

import hashlib
import signal
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

_FILE = "ledger.db"
_PERIOD_S = 0.02


def _payload(number: int, author: str) -> bytes:
    return hashlib.shake_128(f"{author}:{number}".encode()).digest(1024)


def authors(folder: Path) -> list[str]:
    """Who wrote each row. Raises ValueError unless every byte is as it was written."""
    with closing(sqlite3.connect(folder / _FILE)) as db:
        verdict = db.execute("pragma integrity_check").fetchone()[0]
        rows = db.execute("select id, author, payload from ledger order by id").fetchall()
    if verdict != "ok":
        raise ValueError(f"SQLite's integrity check says: {verdict}")
    for expected, (number, author, payload) in enumerate(rows, 1):
        if (number, payload) != (expected, _payload(expected, author)):
            raise ValueError(f"row {expected} is missing or altered")
    return [author for _, author, _ in rows]


def main(folder: Path, author: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with closing(sqlite3.connect(folder / _FILE, isolation_level=None)) as db:
        # The log only grows while the app runs, so even a fuzzy snapshot of it is sound.
        db.execute("pragma journal_mode=wal")
        db.execute("pragma wal_autocheckpoint=0")
        db.execute("create table if not exists ledger(id integer primary key, author, payload)")
        number = db.execute("select count(*) from ledger").fetchone()[0]
        # Not sigtimedwait: if a pause outlasts its timeout, Python can report a false signal.
        while signal.SIGTERM not in signal.sigpending():
            time.sleep(_PERIOD_S)
            number += 1
            row = (number, author, _payload(number, author))
            db.execute("insert into ledger values (?, ?, ?)", row)
            print(number, time.time(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
