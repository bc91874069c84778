"""UCX's CUDA module starts the driver as it loads, so it waits until the program has done that."""

import re

import pytest

DRIVER = """
#include <stdio.h>
static int runs;
int cuInit(unsigned flags) { (void)flags; puts("cuInit"); runs = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 0; return runs ? 0 : 3; }
"""
PROGRAM = """
#include <dlfcn.h>
#include <stdio.h>
#include <ucc/api/ucc.h>
int main(int argc, char **argv)
{
    ucc_lib_config_h lib_config;
    ucc_lib_h lib;
    ucc_context_config_h config;
    ucc_context_h context;
    if (ucc_lib_config_read(NULL, NULL, &lib_config) ||
        ucc_init(&(ucc_lib_params_t){0}, lib_config, &lib) ||
        ucc_context_config_read(lib, NULL, &config))
        return 1;
    for (const char *step = argv[1]; *step; step++) {
        if (*step == 'i')
            ((int (*)(unsigned))dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuInit"))(0);
        else if (ucc_context_create(lib, &(ucc_context_params_t){0}, config, &context))
            return 1;
        else
            puts(dlopen("libuct_cuda.so.0", RTLD_LAZY | RTLD_NOLOAD) ? "with" : "without");
    }
    return ucc_finalize(lib);
}
"""


def make_driver(tree, ucc):
    """A driver without GPUs, with all that UCX and mc/cuda look for."""
    plugin = tree.prefix / "lib/ucc/libucc_mc_cuda.so"
    if not plugin.exists():
        pytest.skip("this build has no mc/cuda")
    wanted = tree.run("nm", "-Du", ucc / "lib/ucx/libuct_cuda.so.0").stdout
    wanted += plugin.read_bytes().decode("latin-1")
    names = set(re.findall(r"\b(?:cu|nvml)[A-Z]\w+", wanted)) - {"cuInit", "cuDeviceGetCount"}
    refusals = "".join(f"int {name}(void) {{ return 3; }}\n" for name in names)
    (tree.work / "driver.c").write_text(DRIVER + refusals)
    tree.run("gcc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1")
    (tree.work / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")


@pytest.mark.parametrize(
    "steps, variables, expected",
    [
        ("cc", {}, "without without"),
        ("ic", {}, "cuInit cuInit with"),
        ("cic", {}, "without cuInit cuInit with"),
        ("c", {"UCX_MODULES": "all"}, "cuInit with"),
    ],
)
def test_ucx_starts_no_driver_that_the_program_has_not(tree, ucc, steps, variables, expected):
    make_driver(tree, ucc)
    (tree.work / "steps.c").write_text(PROGRAM)
    tree.cc("steps.c", "-o", "steps", "-Wl,--disable-new-dtags")
    done = tree.run("./steps", steps, LD_LIBRARY_PATH=f"{tree.work}:{ucc}/lib", **variables)
    assert done.stdout.split() == expected.split()
