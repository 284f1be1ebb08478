"""Stand-ins for the hosts of a cluster, each of which runs `torchrun`.

With namespaces, a host has its own network, name, /tmp and /dev/shm, and sees no other's files.
They meet on a bridge that nothing else is on. Without, they only keep to folders of their own.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from longtail import kernel_cache
from tests.processes import Forked

ROOT = Path(__file__).parents[1]
_NEW_MOUNTS, _NEW_NAME, _NETWORK = 0x20000, 0x4000000, 0x40000000


def call(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


@functools.cache
def why_no_namespaces():
    if sys.platform != "linux" or not all(map(shutil.which, ("ip", "unshare", "mount"))):
        return "needs Linux, with ip, unshare and mount"
    script = "mount -t tmpfs none /run; ip netns add a; ip link add name b type bridge"
    script += "; ip link add name c type veth"
    done = subprocess.run(["unshare", "-mnu", "sh", "-ec", script], capture_output=True, text=True)
    return done.returncode and f"cannot make namespaces, as root can: {done.stderr.strip()}"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, count, is_isolated):
        super().__init__()
        self.folder, self.count, self.is_isolated = folder, count, is_isolated
        self.shared, self._prefix = folder / "shared", f"longtail-test-{os.getpid()}"
        self._ports = itertools.count(29500)

    def __enter__(self):
        self.shared.mkdir()
        for host in range(self.count):
            (self.disk(host) / "tmp").mkdir(parents=True)
        if self.is_isolated:
            with contextlib.ExitStack() as on_failure:
                on_failure.push(self)
                self._connect()
                on_failure.pop_all()
        return self

    def _connect(self):
        switch, names = f"{self._prefix}-switch", ["127.0.0.1 localhost"]
        for space in (switch, *map(self._space, range(self.count))):
            call("ip", "netns", "add", space)
            self.callback(call, "ip", "netns", "delete", space)
        call(*f"ip -n {switch} link add name bridge0 up type bridge".split())
        for host, space in enumerate(map(self._space, range(self.count))):
            port = f"name port{host} up master bridge0"
            call(*f"ip -n {switch} link add {port} type veth peer name eth0 netns {space}".split())
            call(*f"ip -n {space} address add 10.77.0.{host + 1}/24 dev eth0".split())
            for device in ("lo", "eth0"):
                call("ip", "-n", space, "link", "set", device, "up")
            names.append(f"10.77.0.{host + 1} host{host}")
            names.append(f"::ffff:10.77.0.{host + 1} host{host}")
            cache = next(kernel_cache._folders(to_write=True))
            shutil.copytree(cache, self.disk(host) / "kernels", ignore_dangling_symlinks=True)
        (self.folder / "names").write_text("\n".join(names) + "\n")

    def _space(self, host):
        return f"{self._prefix}-{host}"

    def disk(self, host):
        """Only that host sees it, if they are isolated."""
        return self.folder / "disks" / str(host)

    def plug(self, host, is_in):
        """Without its cable, a host closes no connection: it falls silent."""
        state = "up" if is_in else "down"
        call("ip", "-n", f"{self._prefix}-switch", "link", "set", f"port{host}", state)

    def launch(self, hosts, arguments_of, ranks_each=1):
        """Starts torchrun on each host, with the arguments that follow its own."""
        address, port, environment = f"host{hosts[0]}", next(self._ports), {"OMP_NUM_THREADS": "1"}
        if not self.is_isolated:
            with socket.create_server((address := "127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", len(hosts)]
        launcher += [
            "--nproc-per-node",
            ranks_each,
            "--master-addr",
            address,
            "--master-port",
            port,
        ]
        processes = []
        for host in hosts:
            own, first = {"TMPDIR": str(self.disk(host) / "tmp")}, ""
            if self.is_isolated:
                own = {"TMPDIR": "/tmp", "LONGTAIL_CACHE_DIR": str(self.disk(host) / "kernels")}
                place = str(self.folder), host, self._space(host)
                first = f"from tests.hosts import enter; enter{place}"
                own["LONGTAIL_HOST_TIMEOUT"] = "2"
            process = Forked(
                [*launcher, "--node-rank", hosts.index(host), *arguments_of(host)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | environment | own,
                cwd=ROOT,
                start_new_session=True,
                first=f"import tempfile; tempfile.tempdir = None\n{first}",
            )
            processes.append(self.enter_context(process))
            self.callback(kill, process)
        return processes


def kill(process):
    """With all that it has started."""
    if process.poll() is None:
        listed = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True)
        for pid in [process.pid, *map(int, listed.stdout.split())]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def enter(folder, host, space):
    """Makes this process, and all that it starts, that host's."""
    libc, folder = ctypes.CDLL(None, use_errno=True), Path(folder)
    with Path("/run/netns", space).open() as network:
        if libc.setns(network.fileno(), _NETWORK) or libc.unshare(_NEW_MOUNTS | _NEW_NAME):
            raise OSError(ctypes.get_errno(), "Cannot enter the namespaces")
    call("mount", "--make-rprivate", "/")
    socket.sethostname(f"host{host}")
    call("mount", "--bind", folder / "names", "/etc/hosts")
    call("mount", "-t", "tmpfs", "none", "/dev/shm")
    call("mount", "--bind", folder / "shared", folder / "shared")  # so that no link leads there
    for disk in (folder / "disks").iterdir():
        if disk.name != str(host):
            call("mount", "-t", "tmpfs", "-o", "ro", "none", disk)
    own = folder / "disks" / str(host) / "tmp"
    for kept in (folder, ROOT, Path(sys.prefix), Path(sys.base_prefix)):
        if kept.is_relative_to("/tmp"):
            (place := own / kept.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
            call("mount", "--rbind", kept, place)
    call("mount", "--rbind", own, "/tmp")
