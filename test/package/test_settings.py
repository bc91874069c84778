"""Variables and ucc.conf, as ucc_info -c shows them."""

import json
import shutil

import pytest

TUNE = "allreduce:0-4k:@0#bcast:inf"
CLEAN = f"UCC_TLS=shm,self\nUCC_TL_SHM_TUNE={TUNE}\nUCC_ESTIMATED_NUM_EPS=12\n"
MEANT = {"UCC_TLS": "shm,self", "UCC_TL_SHM_TUNE": TUNE, "UCC_ESTIMATED_NUM_EPS": "12"}


def settings(tree, **variables):
    done = tree.run("ucc_info", "-c", **variables)
    assert done.stderr == ""
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


def refusal(tree, **variables):
    done = tree.run("ucc_info", "-c", check=False, **variables)
    assert done.returncode == 1 and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.lower(),
        CLEAN.replace("=", "\xa0=\xa0"),
        CLEAN.replace("UCC_", " \tUCC_").replace("=", " = ").replace("\n", " \n\n"),
        CLEAN.replace("UCC_", "export UCC_").replace("=", '="').replace("\n", '" # why\n'),
        "# " + "long " * 99 + "\n[ucc]\n" + CLEAN.replace("\n", " ; why\n").replace("12", "12 # x"),
        "UCC_TLS=ucp\nOMPI_UCC_TLS=ucp\n" + CLEAN + "OMPI_UCC_TLS=ucp",
    ],
)
def test_ucc_conf_as_people_type_it(tree, text):
    (tree.work / "ucc.conf").write_bytes(text.encode())
    assert MEANT.items() <= settings(tree).items()


def test_a_long_line_is_read_whole(tree):
    tune = "#".join(f"allreduce:{size}-{size + 1}:{size}" for size in range(500))
    (tree.work / "ucc.conf").write_text(f"UCC_TL_SHM_TUNE = {tune}\n")
    assert settings(tree)["UCC_TL_SHM_TUNE"] == tune


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"UCC_TLS=shm\r\n\r\nUCC_CLS\r\n", "ucc.conf:3: expected NAME = VALUE"),
        (b"TLS=shm", "ucc.conf:1: TLS: a name is one word that starts with UCC_"),
        (b"\nUCC_SUMMARY=maybe", "ucc.conf:2: UCC_SUMMARY: 'maybe' is not y or n"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (b"UCC_TUNE=" + b"1#" * 40000, "longer than 65536 bytes"),
        (b"UCC_TLS=shm\n" * 5000, "more than 4096 settings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tree, content, cause):
    (tree.work / "ucc.conf").write_bytes(content)
    assert cause in refusal(tree)


def test_conditional_sections_are_skipped_with_one_warning(tree):
    (tree.work / "ucc.conf").write_text("[vendor=intel ppn=2]\nUCC_TLS=ucp\nUCC_CLS=basic\n")
    done = tree.run("ucc_info", "-c")
    assert "UCC_TLS=all\n" in done.stdout and done.stderr.count("sections with conditions") == 1


def test_the_order_of_sources(tree):
    copy = shutil.copytree(tree.prefix, tree.work / "copy", symlinks=True)
    tree = type(tree)(copy, tree.work)
    (copy / "share").mkdir(exist_ok=True)

    def eps(**variables):
        return settings(tree, **variables)["UCC_ESTIMATED_NUM_EPS"]

    (copy / "share/ucc.conf").write_text("UCC_ESTIMATED_NUM_EPS=1")
    assert eps() == "1"
    (tree.work / "ucc.conf").write_text("UCC_ESTIMATED_NUM_EPS=2")
    assert eps() == eps(UCC_CONFIG_FILE="AUTO") == "2"
    (tree.work / "other").write_text("UCC_ESTIMATED_NUM_EPS=3")
    assert eps(UCC_CONFIG_FILE="other") == "3"
    assert eps(UCC_CONFIG_FILE="other", UCC_ESTIMATED_NUM_EPS=4) == "4"
    assert eps(UCC_CONFIG_FILE="") == "0"
    assert "cannot read absent" in tree.run("ucc_info", "-c", UCC_CONFIG_FILE="absent").stderr


def test_the_printed_settings_read_back(tree):
    variables = MEANT | {"UCC_NET_DEVICES": "a #b"}
    (tree.work / "saved").write_text(tree.run("ucc_info", "-caf", **variables).stdout)
    read_back = settings(tree, UCC_CONFIG_FILE="saved")
    assert read_back == settings(tree, **variables) | {"UCC_CONFIG_FILE": "saved"}


@pytest.mark.parametrize(
    "typed, nearest",
    [
        ("UCC_TSL", "UCC_TLS"),
        ("UCC_LOGLEVEL", "UCC_LOG_LEVEL"),
        ("UCC_TL_SMH_TUNE", "UCC_TL_SHM_TUNE"),
        ("UCC_TL_SHM_TUNING", "UCC_TL_SHM_TUNE"),
    ],
)
def test_a_misspelt_variable_gets_one_warning(tree, typed, nearest):
    (line,) = tree.run("ucc_info", **{typed: "1"}).stderr.splitlines()
    assert line.endswith(f"{typed} is not a setting; the nearest is {nearest}")


def test_every_variable_of_ucc_is_accepted_in_silence(tree, ucc):
    lines = tree.run(ucc / "bin/ucc_info", "-ca").stdout.splitlines()
    theirs = dict(line.split("=", 1) for line in lines if line.startswith("UCC_"))
    assert len(theirs) > 80
    theirs |= {"UCC_TL_NCCL_SYNC": "event", "UCC_HOME": "/opt/ucc", "UCC_TL_CUDA_TUNE": "@linear"}
    assert tree.run("ucc_info", **theirs).stderr == ""


@pytest.mark.parametrize(
    "variables, usable, warning",
    [
        ({"UCC_TLS": "shm"}, {"self", "shm"}, ""),
        ({"UCC_TLS": " SHM , nccl,sharp"}, {"self", "shm"}, ""),
        ({"UCC_TLS": "^ucp,self"}, {"shm"}, ""),
        ({"UCC_TLS": "all,^shm"}, {"self", "ucp"}, ""),
        ({"UCC_TLS": "shm", "UCC_CL_BASIC_TLS": "ucp"}, {"self", "ucp"}, ""),
        ({"UCC_TLS": "rccl"}, {"self", "shm", "ucp"}, "no transport that is installed"),
        ({"UCC_TLS": "shm,upc"}, {"self", "shm"}, "'upc' is no transport"),
    ],
)
def test_the_list_of_transports(tree, variables, usable, warning):
    if not (tree.prefix / "lib/ucc/libucc_tl_ucp.so").exists():
        pytest.skip("built without UCX")
    done = tree.run("ucc_info", "--json", **variables)
    found = {part["name"] for part in json.loads(done.stdout)["components"] if part["usable"]}
    assert found & {"self", "shm", "ucp"} == usable
    assert warning in done.stderr and done.stderr.count("\n") == bool(warning)


@pytest.mark.parametrize(
    "name, value, cause",
    [
        ("UCC_LOG_LEVEL", "loud", "'loud' is not one of fatal, error, warn"),
        ("UCC_CLS", "basic,heir", "'heir' is not one of"),
        ("UCC_ESTIMATED_NUM_EPS", "-1", "not a whole number"),
        ("UCC_LATE_WARNING", "1,5", "not a time"),
        ("UCC_LOG_FILE", "absent/log", "cannot open absent/log"),
        ("UCC_SUMMARY", "a\nb\033[2J", "'a b [2J' is not y or n"),
    ],
)
def test_a_bad_value_is_refused_in_one_line(tree, name, value, cause):
    line = refusal(tree, **{name: value})
    assert name in line and cause in line


def test_the_log_goes_where_it_is_told(tree):
    assert tree.run("ucc_info", UCC_TSL="x", UCC_LOG_LEVEL="ERROR").stderr == ""
    assert tree.run("ucc_info", UCC_TSL="x", UCC_LOG_FILE="log.%p").stderr == ""
    (log,) = tree.work.glob("log.*")
    assert f":{log.suffix[1:]}] tutti warning: UCC_TSL" in log.read_text()
