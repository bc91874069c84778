"""The data finds a network that leads to the peer, and takes the one that the user names."""

import re
from dataclasses import dataclass

import pytest

MIB = 1 << 20

# Shell functions for a test's set-up, which runs on machine 0. Process 1 owns the switches.
PRELUDE = """
set -e
switch() { nsenter --target 1 --net ip "$@"; }
# plug MACHINE INTERFACE SWITCH ADDRESS
plug() {
    switch link show $3 &>/dev/null || switch link add $3 up type bridge
    on m$1 "ip link add $2 type veth peer name $2.$1 netns 1 && ip link set $2 addrgenmode none &&
        ip address add $4 dev $2 $([[ $4 == *:* ]] && echo nodad) && ip link set $2 up"
    switch link set $2.$1 master $3 up
    until on m$1 ip link show $2 | grep -q "state UP"; do sleep 0.02; done
}
# bridge MACHINE NAME ADDRESS: one with a port, since an empty one is down.
bridge() {
    on m$1 "ip link add $2 up type bridge && ip address add $3 dev $2 &&
        ip link add a$2 up master $2 type veth peer name b$2 && ip link set b$2 up"
    until on m$1 ip link show $2 | grep -q "state UP"; do sleep 0.02; done
}
"""


@dataclass
class Outcome:
    statuses: list[int]
    said: str
    sent: dict[str, int]  # The bytes that left machine 0, by interface.
    seconds: float


@pytest.fixture(params=["system's UCX", "conda's UCX"])
def job(request, tree):
    """Runs rank.c on a rig, once `setup` has changed the rig's networks."""
    tree.cc(tree.source / "test/package/rank.c", "-o", "rank", "-Wl,--disable-new-dtags")
    ucx = {}
    if request.param == "conda's UCX":
        ucx["LD_LIBRARY_PATH"] = request.getfixturevalue("ucc") / "lib"

    def run(machines, setup, each=1, oob="context", count=MIB // 4, **variables):
        size = machines * each
        words = " ".join(f"{name}='{value}'" for name, value in (ucx | variables).items())
        script = f"""{PRELUDE}
            {setup}
            set +e
            meet=$(mktemp -d) began=$EPOCHREALTIME
            for rank in $(seq 0 {size - 1}); do
                on m$((rank / {each})) "{words} timeout 40 ./rank $meet $rank {size} {oob} {count}
                    echo status $rank \\$?" &
            done
            wait
            echo took $began $EPOCHREALTIME
            grep . /sys/class/net/*/statistics/tx_bytes"""
        done = tree.run(tree.source / "scripts/rig", f"{machines}x{each}", "bash", "-c", script)
        own = r"^(status|took|/sys/|rank \d+: ).*\n"
        statuses = dict(re.findall(r"^status (\d+) (\d+)", done.stdout, re.MULTILINE))
        sent = re.findall(r"/net/(.*)/statistics/tx_bytes:(\d+)", done.stdout)
        began, ended = re.findall(r"^took (\S+) (\S+)", done.stdout, re.MULTILINE)[0]
        return Outcome(
            [int(statuses[str(rank)]) for rank in range(size)],
            re.sub(own, "", done.stdout, flags=re.MULTILINE) + done.stderr,
            {name: int(count) for name, count in sent},
            float(ended) - float(began),
        )

    return run


def assert_crossed(outcome, interface):
    assert (set(outcome.statuses), outcome.said) == ({0}, "")
    busy = [name for name, count in outcome.sent.items() if count >= MIB // 4 and name != "lo"]
    assert busy == [interface]


TWO_NETWORKS = "plug 0 ib0 fast 198.51.100.1/24; plug 1 ib0 fast 198.51.100.2/24"


@pytest.mark.parametrize("oob", ["context", "team"])
def test_a_bridge_of_containers_is_passed_over(job, oob):
    setup = "bridge 0 docker0 172.17.0.1/16; bridge 1 docker0 172.17.0.1/16"
    assert_crossed(job(2, setup, each=2, oob=oob), "eth0")


@pytest.mark.parametrize(
    "variables, interface",
    [
        ({"NCCL_SOCKET_IFNAME": "eth0"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "wlan, ib\r"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^eth"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=eth,ib0"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^=eth,ib0"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "eth0", "UCC_TL_UCP_SOCKET_IFNAME": "ib0"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "eth0", "UCX_NET_DEVICES": "ib0"}, "ib0"),
    ],
)
def test_settings_steer_the_data(job, variables, interface):
    assert_crossed(job(2, TWO_NETWORKS, **variables), interface)
