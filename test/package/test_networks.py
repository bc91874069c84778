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


# A gateway that answers for its own address, and drops what it should pass on.
BLACK_HOLE = """
    for m in 0 1; do
        on m$m "ip neighbour add 192.0.2.254 lladdr 02:00:00:00:00:01 dev eth0 &&
            ip route replace default via 192.0.2.254 dev eth0"
    done"""
# Machines that are joined by eth1 alone. Their eth0 comes first, and has the default route.
ETH1 = "plug 0 eth1 good 198.51.100.1/24; plug 1 eth1 good 198.51.100.2/24"
UNPLUGGED = "switch link set port1 nomaster"
READDRESSED = (
    'on m1 "ip address flush eth0; ip address add {} dev eth0; ip route add default dev eth0"'
)
ROUTED = """
    plug 0 eth1 good 10.1.0.1/24; plug 1 eth1 good 10.2.0.1/24
    on m0 ip route add 10.2.0.0/24 dev eth1; on m1 ip route add 10.1.0.0/24 dev eth1"""
PRIVATE = "plug 0 ib0 left 10.1.0.1/24; plug 1 ib0 right 10.2.0.1/24"


@pytest.mark.parametrize(
    "setup, interface, oob",
    [
        (f"{ETH1}; {UNPLUGGED}", "eth1", "context"),
        (f"{ETH1}; {UNPLUGGED}", "eth1", "team"),
        (f"{ETH1}; {READDRESSED.format('192.0.2.1/24')}; {UNPLUGGED}", "eth1", "context"),
        (f"{ETH1}; {READDRESSED.format('10.9.0.1/24')}", "eth1", "team"),
        (f"{ROUTED}; {UNPLUGGED}", "eth1", "context"),
        (f"{PRIVATE}; {BLACK_HOLE}", "eth0", "team"),
        (f"plug 0 eth1 good fd00::1/64; plug 1 eth1 good fd00::2/64; {UNPLUGGED}", "eth1", "team"),
        (
            """bridge 0 br0 198.51.100.1/24; bridge 1 br0 198.51.100.2/24
            for m in 0 1; do on m$m "ip address flush eth0; ip link set eth0 master br0"; done""",
            "eth0",
            "context",
        ),
    ],
    ids=[
        "the first is cut",
        "the first is cut, team's allgather",
        "the first has one address everywhere",
        "a subnet beats a default route",
        "only a route leads there",
        "private subnets and a dead gateway",
        "only IPv6 works",
        "the uplink is a bridge",
    ],
)
def test_an_interface_that_does_not_lead_to_the_peer_is_passed_over(job, setup, interface, oob):
    outcome = job(2, setup, each=2, oob=oob)
    outcome.sent.pop("br0", None)
    assert_crossed(outcome, interface)


def test_each_pair_of_machines_finds_its_own_network(job):
    setup = f"{ETH1}; plug 1 eth2 other 10.1.0.2/24; plug 2 eth2 other 10.1.0.3/24; {UNPLUGGED}"
    outcome = job(3, setup)
    assert (outcome.statuses, outcome.said) == ([0, 0, 0], "")
    assert min(outcome.sent["eth0"], outcome.sent["eth1"]) >= MIB


def test_an_address_that_two_peers_share_is_passed_over(job):
    """Both listen on one port, so a connection meant for machine 1 would reach machine 2."""
    setup = f"""{ETH1}; plug 2 eth1 good 198.51.100.3/24
        {READDRESSED.format("192.0.2.3/24")}; {UNPLUGGED}"""
    outcome = job(3, setup, UCX_TCP_PORT_RANGE="20000-20000")
    assert (outcome.statuses, outcome.said) == ([0, 0, 0], "")


@pytest.mark.parametrize(
    "setup, variables, words",
    [
        (
            f"{PRIVATE}; {UNPLUGGED}",
            {},
            [
                "its eth0 at 192.0.2.2 from eth0 (No route to host)",
                "its ib0 at 10.2.0.1",
                "NCCL_SOCKET_IFNAME",
            ],
        ),
        (
            READDRESSED.format("192.0.2.1/24"),
            {},
            ["192.0.2.1 (this machine has that address too)", "UCX_NET_DEVICES"],
        ),
        ("", {"NCCL_SOCKET_IFNAME": "wlan"}, ["no interface", "NCCL_SOCKET_IFNAME=wlan"]),
        (
            f"{PRIVATE}; {BLACK_HOLE}",
            {"UCC_TL_UCP_SOCKET_IFNAME": "ib", "UCC_LINK_TIMEOUT": "2s"},
            ["its ib0 at 10.2.0.1 from ib0 (no answer)", "UCC_TL_UCP_SOCKET_IFNAME=ib"],
        ),
    ],
    ids=["nothing routes", "one address", "a name that matches nothing", "silence"],
)
def test_where_nothing_works_a_line_lists_what_was_tried(job, setup, variables, words):
    outcome = job(2, setup, **variables)
    line = next(line for line in outcome.said.splitlines() if "leads to host m1" in line)
    assert outcome.statuses == [2, 2]
    assert [word for word in words if word not in line] == []
    assert "UCX  " not in outcome.said
    assert outcome.seconds < 10
