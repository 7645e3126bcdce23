"""Two hosts on one machine: network namespaces joined by a veth pair. It needs root."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

ADDRESSES = ["10.78.0.1", "10.78.0.2"]


def launcher_options(host: int, port: int) -> list[str]:
    """What `shardwise run` needs on one of the two hosts."""
    master = ["--master-addr", ADDRESSES[0], "--master-port", str(port)]
    return ["--nodes", "2", "--node-rank", str(host), *master]


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def two_hosts(rate: str) -> Iterator[list[list[str]]]:
    """Yields each host's command prefix. The network is limited to `rate`, such as "1gbit"."""
    names = [f"shardwise-bench-{os.getpid()}-{host}" for host in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip(
            "-n",
            names[0],
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
            limit = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms"]
            subprocess.run(["tc", "-n", name, "qdisc", "add", "dev", "cable", *limit], check=True)
        cores = sorted(os.sched_getaffinity(0))
        yield [
            ["ip", "netns", "exec", name, "taskset", "-c", str(cores[host % len(cores)])]
            for host, name in enumerate(names)
        ]
