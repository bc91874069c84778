"""An unmodified Open MPI runs on the moved tree."""

import re

import pytest


@pytest.mark.parametrize("ranks, transports", [(3, "all"), (2, "ucp")])
def test_tutti_serves_each_call_of_an_mpi_program(tree, ucc, ranks, transports):
    library = tree.prefix / "lib/libucc.so.1"
    tree.run(tree.source / "test/mpi/run", ucc, library, ranks, UCC_TLS=transports)


def test_tutti_serves_each_call_of_an_openshmem_program(tree, ucc):
    tree.run(tree.source / "test/mpi/run", "--shmem", ucc, tree.prefix / "lib/libucc.so.1", 4)


@pytest.fixture
def erring(tree, ucc):
    """Runs a case of erring.c on a rig. `odd` is a variable that rank 1 alone has."""
    tree.run(
        ucc / "bin/mpicc", "-O1", tree.source / "test/mpi/erring.c", "-o", "erring", OMPI_CC="cc"
    )

    def run(layout, *case, odd="", **variables):
        variables["LD_PRELOAD"] = tree.prefix / "lib/libucc.so.1"
        options = "--timeout 40 --mca pml ob1 --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
        if layout.isdigit():  # For spawned processes. It would put all ranks on the first machine.
            options += " --map-by :oversubscribe"
        env = ["env", *(f"{name}={value}" for name, value in variables.items())]
        start = f'[ $PMIX_RANK != 1 ] || export ODD=1 {odd}; exec "$PWD/erring" "$@"'
        command = [*env, ucc / "bin/mpirun", *options.split(), "sh", "-c", start, "-", *case]
        return tree.run(tree.source / "scripts/rig", layout, *command, check=False)

    return run


def assert_right(done):
    assert (done.returncode, done.stdout) == (0, "right\n"), done.stderr


@pytest.mark.parametrize("layout, transports", [("3", "all"), ("2", "ucp"), ("3+2", "all")])
def test_shorter_sends_and_overlapping_buffers_give_what_open_mpi_gives(erring, layout, transports):
    done = erring(layout, "forgivable", UCC_TLS=transports)
    assert_right(done)
    assert "tutti" not in done.stderr


@pytest.mark.parametrize(
    "layout, case, cause",
    [
        ("3", "more", "expects 16 bytes from rank 1"),
        ("2x1", "more blocking", "expects 16 bytes from rank 1"),
        ("3", "null", "buffer is NULL"),
        ("2", "skew", "allreduce"),
    ],
)
def test_a_failed_call_ends_the_job_with_our_line(erring, layout, case, cause):
    done = erring(layout, *case.split())
    assert done.returncode and not done.stdout  # mpirun's status may be that of a peer's error.
    assert re.search(f"ending the job.*{cause}", done.stderr), done.stderr


def test_a_bad_setting_on_one_rank_ends_the_job(erring):
    done = erring("2", "plain", odd="UCC_SUMMARY=perhaps")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search("ending the job.*UCC_SUMMARY", done.stderr), done.stderr


def test_a_team_that_all_refuse_is_left_to_open_mpi(erring):
    done = erring("2", "merge", odd="UCC_TL_UCP_TUNE=bcast:@chain")
    assert_right(done)
    assert "TUNE differs" in done.stderr


def test_a_communicator_with_a_spawned_process_is_left_to_open_mpi(erring):
    done = erring("2", "merge")
    assert_right(done)
    assert "tutti" not in done.stderr
