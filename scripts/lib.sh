# shellcheck shell=bash
# What the scripts share: installing packages, and configuring a build tree. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tutti
jobs=${JOBS:-$(nproc)}
torch_python=${TUTTI_PYTHON:-$cache/torch/bin/python}

apt_install() {
    local package missing=() as_root=()
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian, so I assume that you have the equivalents of: $*" >&2
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing ${missing[*]}"
    "${as_root[@]}" apt-get -qq update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_packages() {
    apt_install gcc libc6-dev make autoconf automake pkgconf help2man libinih-dev libjansson-dev \
        libucx-dev libhwloc-dev libpmix-dev libibverbs-dev librdmacm-dev libsodium-dev \
        libopenmpi-dev libmpich-dev
}

# Python's tools go in $cache/python.
install_test_packages() {
    local list=$root/test/requirements.txt
    install_build_packages
    apt_install g++ gfortran libgtest-dev cmake iproute2 nftables ethtool python3-venv \
        python3-matplotlib
    cmp -s "$list" "$cache/python/requirements.txt" && return
    python3 -m venv "$cache/python"
    "$cache/python/bin/pip" -q --disable-pip-version-check install -r "$list"
    cp "$list" "$cache/python/requirements.txt"
}

install_lint_packages() {
    apt_install clang-format clang-tidy shellcheck
}

# conda_env ompi|mpich|torch makes the environment $cache/NAME of conda-forge's packages.
conda_env() {
    local packages conda program=mpiexec
    case $1 in
    ompi) packages=(ucc=1.8.0 openmpi=5.0.11 ucx=1.22 cuda-cudart=12) ;;
    mpich) packages=(mpich=5.0.2) ;;
    torch)
        packages=('pytorch=2.13.0=cpu_generic*' python=3.12 numpy patchelf pip pytest)
        program=pytest
        ;;
    esac
    [[ -x $cache/$1/bin/$program ]] && return
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "${packages[*]} come from conda-forge: put micromamba, mamba or conda on PATH" >&2
        return 1
    fi
    echo "Installing ${packages[*]} in $cache/$1" >&2
    "$conda" create -q -y -p "$cache/$1" -c conda-forge "${packages[@]}" >/dev/null
}

# configure_tree DIRECTORY [OPTION...] leaves a tree that has these options already as it is.
configure_tree() {
    local tree=$1
    shift
    [[ -x $root/configure ]] || "$root/autogen.sh"
    [[ -f $tree/Makefile && -f $tree/options && $(<"$tree/options") == "$*" ]] && return
    mkdir -p "$tree"
    [[ ! -f $tree/Makefile ]] || make -s -C "$tree" clean >/dev/null
    (cd "$tree" && "$(realpath --relative-to=. "$root")/configure" -q "$@" && echo "$*" >options)
}

make_in() {
    make -s -j"$jobs" --no-print-directory V=0 -C "$@"
}

# PyTorch is conda-forge's CPU build, unless TUTTI_PYTHON names a Python that has it.
install_torch() {
    [[ -n ${TUTTI_PYTHON:-} ]] || conda_env torch
}

# The flags with which a C++ file finds PyTorch's headers, one on each line.
torch_flags() {
    install_torch && "$torch_python" -c '
import sysconfig
from torch.utils.cpp_extension import include_paths
for path in *include_paths(), sysconfig.get_path("include"):
    print(f"-isystem{path}")'
}

# install_backend TREE makes a wheel with that build tree's library, and installs it in TREE/torch.
install_backend() {
    local home=$1/torch pip=("$torch_python" -m pip -q --disable-pip-version-check)
    install_torch || return
    [[ -f $home/for && $(<"$home/for") == "$torch_python" &&
        -z $(find "$1/lib" "$root"/{setup.py,python/src,python/tutti_torch} -type f -newer "$home/for") ]] &&
        return
    rm -rf "$home"
    TUTTI_BUILD=$1 "${pip[@]}" wheel --no-build-isolation --no-deps -w "$home" "$root" || return
    PIP_ROOT_USER_ACTION=ignore "${pip[@]}" install --no-deps --target "$home" "$home"/*.whl || return
    echo "$torch_python" >"$home/for"
}
