"""Adds up the suites in a directory, each a NAME.status and a NAME.xml in JUnit's format.

A skipped test counts as failed, unless its reason names something that this machine does lack.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

CAUSE_LETTERS = 1500


@cache
def succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and not (
        subprocess.run(command, capture_output=True).returncode
    )


def is_root() -> bool:
    """A container's root may lack the right to make namespaces."""
    return os.geteuid() == 0 and succeeds("unshare", "--net", "--mount", "--uts", "true")


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def has_cuda_toolkit() -> bool:
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def has_nccl_header() -> bool:
    places = ("/usr/include", "/usr/local/cuda/include")
    return has_cuda_toolkit() and any(Path(place, "nccl.h").exists() for place in places)


def is_debian_on_x86() -> bool:
    return platform.machine() == "x86_64" and Path("/etc/debian_version").exists()


# A pattern in a skip's reason, and whether that reason holds here. Nothing that the scripts install
# is among them.
EXCUSES: dict[str, Callable[[], bool]] = {
    "^the page says: ": lambda: True,
    "takes? root|cannot make namespaces|no rig of namespaces": lambda: not is_root(),
    "refuses user namespaces": lambda: not succeeds("unshare", "--user", "true"),
    "has no IPv6": lambda: not Path("/proc/net/if_inet6").exists(),
    "on one core": lambda: len(os.sched_getaffinity(0)) == 1,
    "Debian's kernel for x86-64": lambda: not is_debian_on_x86(),
    "no git checkout": lambda: not (Path(__file__).parents[1] / ".git").exists(),
    # Unless TUTTI_PYTHON names another, the tests' PyTorch is built for the CPU.
    "PyTorch sees no GPU": lambda: not (has_gpu() and os.environ.get("TUTTI_PYTHON")),
    "only the driver's double can|the real one is in use": has_gpu,
    "without CUDA|no mc/cuda|double is not built": lambda: not has_cuda_toolkit(),
    "without libtutti_nccl|NCCL's header": lambda: not has_nccl_header(),
    "Debian's .* is missing": lambda: not shutil.which("apt-get"),
    "(Open MPI|UCC|ucc=[0-9.]+) is not installed": lambda: not any(
        map(shutil.which, ("micromamba", "mamba", "conda"))
    ),
}


def tally(status: Path, skips: dict[str, list[str]], failures: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    report = status.with_suffix(".xml")
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
        name = f"{status.stem}: {case.get('classname')}.{case.get('name')}"
        skip = case.find("skipped")
        faults = [*case.iter("failure"), *case.iter("error")]
        if faults:
            counts["failed"] += 1
            failures.append(f"FAILED {name}: {faults[0].get('message', '')[:CAUSE_LETTERS]}")
        elif skip is not None:
            reason = " ".join(skip.get("message", "").split())
            if any(re.search(words, reason) and holds() for words, holds in EXCUSES.items()):
                counts["skipped"] += 1
                skips.setdefault(reason, []).append(name)
            else:
                counts["failed"] += 1
                failures.append(f"FAILED {name}: this machine should not skip it: {reason}")
        elif case.get("status") != "notrun":  # A disabled test, which another one starts.
            counts["passed"] += 1
    code = int(status.read_text())
    if not counts["failed"] and (code or not counts["passed"]):
        counts["failed"] += 1
        failures.append(f"FAILED {status.stem}: exit status {code} after {counts['passed']} passes")
    return counts


def main(results: Path) -> int:
    skips: dict[str, list[str]] = {}
    failures: list[str] = []
    statuses = sorted(results.glob("*.status"))
    total = sum((tally(status, skips, failures) for status in statuses), Counter[str]())
    for reason, names in skips.items():
        print(f"skipped {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {reason}")
    for failure in failures:
        print(failure)
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return int(bool(total["failed"]))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
