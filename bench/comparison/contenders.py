"""Who takes part, and how each is started at its best."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from .cells import Stage

RIG = Path(__file__).resolve().parents[2] / "scripts/rig"
WITH_MPS = RIG.with_name("with-mps")
TORCH_TIMER = Path(__file__).with_name("torch_timer.py")


@dataclass(frozen=True)
class Places:
    tutti: Path
    ompi: Path  # Open MPI, UCC and UCX
    mpich: Path
    impi: Path  # Intel MPI
    timers: Path
    python: Path  # one that has PyTorch
    before: Path  # another Tutti
    nccl: Path  # NVIDIA's


@dataclass(frozen=True)
class Contender:
    timer: str  # "floor", "ucc", "ompi", "mpich", "impi", "torch" or "streams"; empty if computed
    role: str = "peer"
    library: str = ""  # "tutti", "before" or "ucc" if that library must serve every call
    style: str = ""  # overrides the series' way to make a call
    launched: bool = False  # an MPI's timer runs under `tutti`
    loss: int = 0  # percent of UDP packets that the rig drops
    env: dict[str, str] = field(default_factory=dict)

    def with_env(self, **env: str) -> Contender:
        return replace(self, env=self.env | env)

    def library_file(self, places: Places) -> Path:
        ours = {"tutti": places.tutti, "before": places.before}
        return ours.get(self.library, places.ompi) / "lib/libucc.so.1"


TUTTI = Contender("ucc", "us", "tutti")
UCC = Contender("ucc", "peer", "ucc")
OMPI = Contender("ompi", env={"OMPI_MCA_pml": "ob1"})
OMPI_UCX = Contender("ompi").with_env(
    OMPI_MCA_pml="ucx", OMPI_MCA_pml_ucx_tls="any", OMPI_MCA_pml_ucx_devices="any"
)
TUTTI_MCAST = TUTTI.with_env(UCC_TL_MLX5_UDP_INTERFACE="eth0")
OMPI_ON_UCC = OMPI.with_env(OMPI_MCA_coll_ucc_enable="1", OMPI_MCA_coll_ucc_priority="100")
MPICH = Contender("mpich")
IMPI = Contender("impi", env={"I_MPI_FABRICS": "shm"})
GLOO = Contender("torch", env={"BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"})
TUTTI_STREAMS = Contender("streams", "us", env={"NCCL_SOCKET_IFNAME": "lo"})
NCCL_STREAMS = replace(TUTTI_STREAMS, role="peer").with_env(
    NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0", NCCL_MAX_CTAS="{blocks}"
)
NCCL_SOCKETS = NCCL_STREAMS.with_env(NCCL_SOCKET_IFNAME="eth0")
THREADS = {"RANKS_ARE": "threads", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}

CONTENDERS = {
    "tutti": TUTTI,
    "before": Contender("ucc", "peer", "before"),
    "floor": Contender("floor", "floor"),
    "copy": Contender("ucc", "floor", style="copy"),
    "links": Contender("", "floor"),
    "ucc": UCC,
    "ompi-han": OMPI.with_env(OMPI_MCA_coll_han_priority="100"),
    "ompi-chain": replace(OMPI, role="aside").with_env(
        OMPI_MCA_coll="^han",
        OMPI_MCA_coll_tuned_use_dynamic_rules="1",
        OMPI_MCA_coll_tuned_bcast_algorithm="3",
        OMPI_MCA_coll_tuned_bcast_algorithm_segmentsize="16384",
    ),
    "ompi": OMPI,
    "ompi-ucx": OMPI_UCX,
    "mpich": MPICH,
    "impi": IMPI,
    **{
        f"tutti-{mpi.timer}": replace(mpi, role="us", library="tutti", launched=True)
        for mpi in (OMPI, MPICH, IMPI)
    },
    "ompi+tutti": replace(OMPI_ON_UCC, role="us", library="tutti"),
    "ompi+ucc": replace(OMPI_ON_UCC, library="ucc"),
    "tutti-unknown": replace(TUTTI, style="unknown"),
    "tutti-mappable": replace(TUTTI, style="mappable"),
    "floor-peer": Contender("floor"),
    "tutti-mcast": TUTTI_MCAST,
    "tutti-loss": replace(TUTTI_MCAST, role="aside", loss=1),
    "tutti-host": replace(TUTTI, role="peer"),
    "tutti-ucp": TUTTI.with_env(UCC_TLS="ucp"),
    "ucc-ucp": UCC.with_env(UCC_TLS="ucp"),
    "ucc-hier": UCC.with_env(UCC_CLS="basic,hier"),
    "torch-tutti": Contender("torch", "us", env={"BACKEND": "tutti"}),
    "torch-tutti-cuda": Contender("torch", "us", env={"BACKEND": "tutti_cuda"}),
    "gloo": GLOO,
    # On few cores, Gloo's small calls take milliseconds unless its threads run as SCHED_BATCH.
    "gloo-batch": GLOO.with_env(BATCH="y"),
    "torch-nvidia": Contender("torch", env=NCCL_STREAMS.env | {"BACKEND": "nccl"}),
    "tutti-nccl": TUTTI_STREAMS,
    "nvidia": NCCL_STREAMS,
    "nvidia-wide": NCCL_STREAMS.with_env(NCCL_MIN_CTAS="{blocks}"),
    "bare": replace(TUTTI_STREAMS, role="floor"),
    "tutti-sockets": TUTTI_STREAMS.with_env(NCCL_SOCKET_IFNAME="eth0", UCX_TLS="tcp"),
    "nvidia-sockets": NCCL_SOCKETS,
    "nvidia-helped": NCCL_SOCKETS.with_env(NCCL_SOCKET_NTHREADS="4", NCCL_NSOCKS_PERTHREAD="2"),
    "tutti-threads": TUTTI_STREAMS.with_env(**THREADS, UCC_TL_CUDA_ENQUEUE="always"),
    "nvidia-threads": NCCL_STREAMS.with_env(**THREADS),
    # TL UCP stays for set-up only, so a call that NCCL refuses is refused.
    "nccl": UCC.with_env(
        UCC_CL_BASIC_TLS="nccl,ucp",
        UCC_TL_UCP_TUNE="barrier,allreduce,bcast,allgather,alltoall,reduce_scatter:0",
    ),
}


def forced(places: Places, collective: str) -> dict[str, Contender]:
    """Tutti with each of the collective's algorithms forced, as peers of its default choice."""
    description = json.loads(subprocess.check_output([places.tutti / "bin/ucc_info", "--json"]))
    peer = replace(TUTTI, role="peer")
    return {
        algorithm["name"]: peer.with_env(UCC_TL_UCP_TUNE=f"{collective}:@{algorithm['name']}")
        for algorithm in description["algorithms"][collective]
        if not algorithm["help"].startswith("runs as ")
    }


def environment(contender: Contender, stage: Stage, places: Places, gpu: bool) -> dict[str, str]:
    """The variables that a contender runs with. Tutti and UCC get the same UCX."""
    libraries = [{"mpich": places.mpich, "impi": places.impi}.get(contender.timer, places.ompi)]
    if contender.library in ("tutti", "before"):
        libraries.insert(0, contender.library_file(places).parents[1])
    path = [str(prefix / "lib") for prefix in libraries] + [os.environ.get("LD_LIBRARY_PATH", "")]
    network = ",tcp" if stage.on_rig else ""
    env = {
        "LD_LIBRARY_PATH": ":".join(filter(None, path)),
        "UCX_TLS": os.environ.get("UCX_TLS", "sm,self" + network + (",cuda" if gpu else "")),
        "OMPI_MCA_btl": "self,sm" + network + (",smcuda" if gpu else ""),
        "OMPI_MCA_mpi_yield_when_idle": "0",
    }
    if gpu:
        env["OMPI_MCA_opal_cuda_support"] = "1"
    if gpu and contender.library == "ucc":
        env["CUDA_MODULE_LOADING"] = "EAGER"  # A lazy load waits for UCC's own spinning kernel.
    if stage.ranks > len(os.sched_getaffinity(0)):
        env["OMPI_MCA_mpi_yield_when_idle"] = "1"
        # Without these MPICH spins through its time slice, and a barrier takes 27 ms, not 29 us.
        env["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
        env["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "0"
        env["I_MPI_THREAD_YIELD"] = env["I_MPI_WAIT_MODE"] = "1"
    return env | contender.env


def rig(contender: Contender, stage: Stage) -> list[str]:
    """What goes before a command that is to run on the stage's machines."""
    shaping = ["--mbit", str(stage.link_mbit)] if stage.link_mbit else []
    return [str(RIG), *shaping, "--loss", str(contender.loss), stage.layout] if stage.on_rig else []


def command(contender: Contender, stage: Stage, places: Places, gpu: bool, board: str) -> list[str]:
    """The command line. `board` is an empty file, in which launched ranks meet."""
    ranks = "1" if contender.style == "copy" else str(stage.ranks)
    blocks = min(64, 128 // stage.ranks)  # Those of all NCCL's ranks must fit one H100 at once.
    own = {name: value.replace("{blocks}", str(blocks)) for name, value in contender.env.items()}
    machines = [f"m{m}" for m, count in enumerate(stage.machines) for _ in range(count)]
    machines *= stage.on_rig
    if contender.timer == "torch":  # One thread computes on each rank, as under torchrun.
        variables = {"PYTHONPATH": places.tutti / "torch", "OMP_NUM_THREADS": 1} | own
        if own["BACKEND"] == "nccl":
            variables["LD_PRELOAD"] = places.nccl / "lib/libnccl.so.2"
        if stage.on_rig:
            variables["GLOO_SOCKET_IFNAME"] = "eth0"
        program = [places.python, TORCH_TIMER, board, ranks, "cuda" if gpu else "cpu", *machines]
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*rig(contender, stage), "env", *settings, *map(str, program)]

    if contender.timer == "streams":
        others = {"peer": places.nccl / "lib", "floor": places.timers / "bare"}
        folder = others.get(contender.role, places.tutti / "lib/tutti")
        settings = [f"{name}={value}" for name, value in own.items()]
        path = f"LD_LIBRARY_PATH={folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        kind = contender.env.get("RANKS_ARE", "processes")
        steps = ["env", path, *settings, str(places.timers / "timer-streams"), ranks, kind]
        return [*rig(contender, stage), str(WITH_MPS), *steps, *machines] if stage.on_rig else steps

    env = environment(contender, stage, places, gpu)
    rank_env = [f"{name}={value}" for name, value in env.items()]
    timer = [str(places.timers / f"timer-{contender.timer}"), board, ranks]
    if contender.launched:
        timer.insert(0, str(places.tutti / "bin/tutti"))
    elif contender.timer == "ompi" and contender.library == "tutti":
        rank_env.append(f"LD_PRELOAD={contender.library_file(places)}")

    if contender.timer == "mpich":
        launcher = [str(places.mpich / "bin/mpiexec"), "-n", ranks]
        launcher += [] if stage.on_rig else ["-launcher", "fork", "-hosts", "127.0.0.1"]
    elif contender.timer == "impi":
        launcher = ["env", f"PATH={places.impi}/bin:{os.environ['PATH']}", "I_MPI_HYDRA_IFACE=lo"]
        launcher += ["I_MPI_PIN=off", "mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1"]
        launcher += ["-n", ranks]
    elif contender.timer == "ompi" or stage.on_rig:
        launcher = ["env", "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]
        launcher += [str(places.ompi / "bin/mpirun"), "-n", ranks]
        launcher += ["--oversubscribe", "--bind-to", "none"]
    else:
        launcher, timer[1] = [], "fork"

    return [*rig(contender, stage), *launcher, "env", *rank_env, *timer, "gpu" if gpu else "host"]
