"""`/metrics`, `/healthz` and `/readyz`. The cluster's figures are read when they are scraped."""

import threading
import time
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from socket import AF_INET, AF_INET6

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from scheduler.daemon.runner import Runner
from scheduler.daemon.settings import Histogram, Tally
from scheduler.model.errors import BerthError
from scheduler.store import overview
from scheduler.store.link import Link

STUCK_AFTER = 60.0  # far above the longest pass or wait of any loop
CAUSES = ("task", "node", "room", "claim", "volume", "density", "gang")
STATUSES = ("ready", "cordoned", "draining", "offline")


class _Figures(Collector):
    def __init__(self, url: str, tally: Tally) -> None:
        self._link, self._lock, self._tally = Link(url, "berth-metrics"), threading.Lock(), tally

    def collect(self) -> Iterator[Metric]:
        tally = self._tally
        yield CounterMetricFamily(
            "berth_placements", "Tasks that this replica assigned.", tally.placements
        )
        yield CounterMetricFamily(
            "berth_turn_timeouts", "Times it went on without a turn.", tally.turn_timeouts
        )
        lost = CounterMetricFamily(
            "berth_lost_claims", "Claims that a guard refused.", labels=["cause"]
        )
        for cause in CAUSES:
            lost.add_metric([cause], tally.lost_claims[cause])
        yield lost
        yield _histogram("berth_round_seconds", "Rounds that wrote something.", tally.round_seconds)
        yield _histogram(
            "berth_time_to_assignment_seconds", "From queued to assigned.", tally.time_to_assignment
        )
        try:
            cluster = self._cluster()
        except BerthError:
            cluster = []
        yield GaugeMetricFamily(
            "berth_database_up", "Whether this scrape could read it.", bool(cluster)
        )
        yield from cluster

    def _cluster(self) -> list[Metric]:
        with self._lock, self._link.use() as conn:
            pools, queues = overview.pools(conn), overview.queues(conn)
        pending = GaugeMetricFamily("berth_pending_tasks", "Tasks without a node.", labels=["pool"])
        oldest = GaugeMetricFamily(
            "berth_pending_oldest_seconds", "Age of the oldest.", labels=["pool"]
        )
        nodes = GaugeMetricFamily("berth_nodes", "Nodes by status.", labels=["pool", "status"])
        unit = "millicores, bytes or a count"
        reserved = GaugeMetricFamily(
            "berth_reserved", f"On ready nodes: {unit}.", labels=["pool", "resource"]
        )
        ceiling = GaugeMetricFamily(
            "berth_ceiling", f"Of ready nodes: {unit}.", labels=["pool", "resource"]
        )
        for pool in pools:
            count, age = queues.get(pool.pool, (0, 0))
            pending.add_metric([pool.pool], count)
            oldest.add_metric([pool.pool], age)
            for status in STATUSES:
                nodes.add_metric([pool.pool, status], pool.nodes.get(status, 0))
            for resource, amount in pool.ceiling.items():
                ceiling.add_metric([pool.pool, resource], amount)
                reserved.add_metric([pool.pool, resource], pool.reserved.get(resource, 0))
        return [pending, oldest, nodes, reserved, ceiling]


def _histogram(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*map(str, map(float, histogram.BOUNDS)), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(name, text, buckets, histogram.sum)


def serve(address: tuple[str, int], url: str, tally: Tally, runners: Sequence[Runner]) -> None:
    registry = CollectorRegistry()
    registry.register(_Figures(url, tally))
    ProcessCollector(registry=registry)

    def answer(path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            return 200, generate_latest(registry)
        if path not in ("/healthz", "/readyz"):
            return 404, b"try /metrics, /healthz or /readyz\n"
        for runner in runners:
            if time.monotonic() - runner.passed_at > STUCK_AFTER:
                return 503, f"the {runner.name} loop is stuck\n".encode()
            if path == "/readyz" and not runner.connected:
                return 503, b"the database is unavailable\n"
        return 200, b"ok\n"

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            pass  # a scrape is no news

    class Server(ThreadingHTTPServer):
        address_family = AF_INET6 if ":" in address[0] else AF_INET

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise BerthError(
            f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}"
        ) from error
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
