"""A small shop in SQLite, stocked with made-up orders."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from backstream import ToolError

_STOCK = """
CREATE TABLE orders (id TEXT PRIMARY KEY, item TEXT, status TEXT, cents INTEGER);
CREATE TABLE refunds (call_id TEXT PRIMARY KEY, order_id TEXT REFERENCES orders, cents INTEGER);
INSERT INTO orders VALUES
    ('1041', 'Wool scarf', 'Delivered', 3200),
    ('1042', 'Storm umbrella', 'Shipped', 4850),
    ('1043', 'Rain boots', 'Packed', 7900);
"""
_ORDERS = """
SELECT id, item, status, cents, (SELECT total(cents) FROM refunds WHERE order_id = id) FROM orders
"""


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    status: str
    total_usd: Decimal
    refunded_usd: Decimal


class Shop:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._transaction() as db:
            db.executescript(_STOCK)

    def orders(self) -> list[Order]:
        with self._transaction() as db:
            return [_order(*row) for row in db.execute(_ORDERS)]

    def order(self, order_id: str) -> Order:
        with self._transaction() as db:
            return _find(db, order_id)

    def refund(self, order_id: str, amount: Decimal, call_id: str) -> Order:
        """Keyed by the call, so that running it again changes nothing."""
        with self._transaction() as db:
            db.execute("DELETE FROM refunds WHERE call_id = ?", [call_id])
            order = _find(db, order_id)
            if amount > (left := order.total_usd - order.refunded_usd):
                raise ToolError(f"Order {order.id} has only ${left} left to refund.")
            db.execute(
                "INSERT INTO refunds VALUES (?, ?, ?)", [call_id, order.id, int(amount * 100)]
            )
            return _find(db, order_id)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path)) as db, db:
            yield db


def _find(db: sqlite3.Connection, order_id: str) -> Order:
    row = db.execute(f"{_ORDERS} WHERE id = ?", [order_id.strip("# ")]).fetchone()
    if row is None:
        raise ToolError(f"There is no order {order_id}.")
    return _order(*row)


def _order(id: str, item: str, status: str, cents: int, refunded: float) -> Order:
    return Order(id, item, status, Decimal(cents).scaleb(-2), Decimal(int(refunded)).scaleb(-2))
