/* Surroundings for a rank: namespaces, a network of machines, and refused system calls. */
#include "sandbox.h"

#include <gtest/gtest.h>

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <sstream>

namespace
{

void must(long result, const char *what)
{
    ASSERT_GE(result, 0) << what << ": " << strerror(errno);
}

/* Whether `body` returns true in a process of its own. */
template <typename Body> bool in_child(Body body)
{
    int         status = -1;
    const pid_t pid    = fork();

    if (pid == 0)
        _exit(body() ? 0 : 1);
    return pid > 0 && waitpid(pid, &status, 0) == pid && status == 0;
}

void write_file(const char *path, const std::string &text)
{
    const int fd = open(path, O_WRONLY | O_CLOEXEC);
    must(write(fd, text.data(), text.size()), path);
    close(fd);
}

void own_mounts()
{
    must(unshare(CLONE_NEWNS), "unshare");
    must(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "mount");
}

int new_network_namespace()
{
    const int home = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    must(unshare(CLONE_NEWNET), "unshare");
    const int made = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    must(setns(home, CLONE_NEWNET), "setns");
    close(home);
    return made;
}

/* It runs in the caller's network namespace if that of the argument is -1. */
pid_t start_shell(int network_namespace, const std::string &script)
{
    const std::string line = "PATH=$PATH:/usr/sbin\n" + script;
    const pid_t       pid  = fork();

    if (pid == 0) {
        if (network_namespace < 0 || setns(network_namespace, CLONE_NEWNET) == 0)
            execl("/bin/sh", "sh", "-ec", line.c_str(), nullptr);
        _exit(1);
    }
    return pid;
}

void shell_in(int network_namespace, const std::string &script)
{
    const pid_t pid    = start_shell(network_namespace, script);
    int         status = -1;
    ASSERT_TRUE(pid > 0 && waitpid(pid, &status, 0) == pid && status == 0) << script;
}

} // namespace

bool can_make_machines()
{
    return in_child([] { return unshare(CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWUTS) == 0; });
}

bool can_make_user_namespace()
{
    return in_child([] { return unshare(CLONE_NEWUSER) == 0; });
}

void enter_user_namespace()
{
    const std::string uid = std::to_string(getuid());
    const std::string gid = std::to_string(getgid());

    must(unshare(CLONE_NEWUSER), "unshare");
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", uid + " " + uid + " 1");
    write_file("/proc/self/gid_map", gid + " " + gid + " 1");
}

void limit_locked_memory(size_t bytes)
{
    const rlimit             limit  = {bytes, bytes};
    __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct   sets[_LINUX_CAPABILITY_U32S_3];

    must(setrlimit(RLIMIT_MEMLOCK, &limit), "setrlimit");
    must(static_cast<int>(syscall(SYS_capget, &header, sets)), "capget");
    sets[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    must(static_cast<int>(syscall(SYS_capset, &header, sets)), "capset");
}

void become_user(unsigned uid)
{
    must(setgroups(0, nullptr), "setgroups");
    must(setgid(uid), "setgid");
    must(setuid(uid), "setuid");
    must(prctl(PR_SET_DUMPABLE, 1), "prctl"); /* As after an exec. */
    must(prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
}

void join_shared_memory(pid_t owner)
{
    must(unshare(CLONE_FS), "unshare");
    for (const char *kind : {"mnt", "ipc"}) {
        const std::string path = "/proc/" + std::to_string(owner) + "/ns/" + kind;
        const int         fd   = open(path.c_str(), O_RDONLY | O_CLOEXEC);
        must(setns(fd, 0), "setns");
        close(fd);
    }
}

void own_shared_memory(size_t bytes)
{
    own_mounts();
    must(unshare(CLONE_NEWIPC), "unshare");
    must(mount("tmpfs", "/dev/shm", "tmpfs", 0, ("size=" + std::to_string(bytes)).c_str()),
         "mount /dev/shm");
}

void refuse_system_call(long number, int error)
{
    sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(number), 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<uint32_t>(error)),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog program = {std::size(filter), filter};

    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
    must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
}

std::string read_from(int fd, size_t offset)
{
    std::string text;
    char        chunk[4096];
    ssize_t     bytes = 0;

    while ((bytes = pread(fd, chunk, sizeof(chunk), static_cast<off_t>(offset + text.size()))) > 0)
        text.append(chunk, bytes);
    return text;
}

std::string read_file(const std::string &path)
{
    const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    must(fd, path.c_str());
    std::string text = read_from(fd);
    close(fd);
    return text;
}

std::vector<std::string> list_directory(const std::string &path)
{
    std::vector<std::string> names;
    DIR                     *directory = opendir(path.c_str());

    if (!directory) {
        must(-1, path.c_str());
        return names;
    }
    while (const dirent *entry = readdir(directory))
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            names.emplace_back(entry->d_name);
    closedir(directory);
    std::sort(names.begin(), names.end());
    return names;
}

Segments shared_segments()
{
    const std::string  name = "/memfd:tutti";
    std::istringstream maps(read_file("/proc/self/maps"));
    Segments           segments;

    for (std::string line; std::getline(maps, line);) {
        std::istringstream fields(line);
        std::string        range, skipped, path;
        ino_t              inode = 0;

        fields >> range >> skipped >> skipped >> skipped >> inode >> path;
        if (path == name)
            segments.inodes.insert(inode);
        else if (path.rfind("/SYSV", 0) != 0 && path.rfind("/dev/shm/ucx", 0) != 0)
            continue; /* UCX's queues count as mapped too. */
        segments.mapped_bytes += std::stoul(range.substr(range.find('-') + 1), nullptr, 16) -
                                 std::stoul(range, nullptr, 16);
    }
    for (const std::string &fd : list_directory("/proc/self/fd")) {
        const std::string link = "/proc/self/fd/" + fd;
        std::string       target(name.size(), 0);
        struct stat       file {
        };

        if (readlink(link.c_str(), target.data(), target.size()) > 0 && target == name &&
            stat(link.c_str(), &file) == 0)
            segments.inodes.insert(file.st_ino);
    }
    return segments;
}

size_t open_descriptors()
{
    return list_directory("/proc/self/fd").size();
}

Outage outage_between(unsigned a, unsigned b, const std::string &match)
{
    return {{a, b, match}, {b, a, match}};
}

void shell(const std::string &script)
{
    shell_in(-1, script);
}

Network::Network(std::vector<unsigned> machine_of_rank, const std::string &script)
    : machine_of_rank(std::move(machine_of_rank)), bridge(new_network_namespace())
{
    const unsigned last =
        *std::max_element(this->machine_of_rank.begin(), this->machine_of_rank.end());

    shell_in(bridge, "ip link add bridge0 up type bridge");
    for (unsigned machine = 0; machine <= last; machine++) {
        machines.push_back(new_network_namespace());
        const std::string number = "n=" + std::to_string(machine) + "\n";
        shell_in(bridge, number +
                             "ip link add port$n up master bridge0 type veth peer name eth0 "
                             "netns /proc/$PPID/fd/" +
                             std::to_string(machines.back()));
        shell_in(machines.back(),
                 number +
                     "ip link set lo up\n"
                     "ip address add 192.0.2.$((n + 1))/24 dev eth0\n"
                     "ip link set eth0 up\n"
                     "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done\n" +
                     script);
    }
}

Network::~Network()
{
    for (const int machine : machines)
        close(machine);
    close(bridge);
}

void Network::enter(unsigned rank) const
{
    const unsigned    machine = machine_of_rank.at(rank);
    const std::string host    = "machine" + std::to_string(machine);

    must(setns(machines[machine], CLONE_NEWNET), "setns");
    must(unshare(CLONE_NEWUTS), "unshare");
    must(sethostname(host.data(), host.size()), "sethostname");
    own_mounts();
    must(mount("sysfs", "/sys", "sysfs", 0, nullptr), "mount /sys"); /* UCX lists devices there. */
    setenv("UCX_TLS", "tcp,self", 1); /* Its shared memory would cross namespaces. */
}

void Network::begin(const Outage &outage) const
{
    std::string rules;
    for (const Drop &drop : outage) {
        if (drop.from != Drop::ANY)
            rules += "iifname port" + std::to_string(drop.from) + " ";
        if (drop.to != Drop::ANY)
            rules += "oifname port" + std::to_string(drop.to) + " ";
        rules += "meta l4proto tcp " + drop.match + " drop; ";
    }
    shell_in(bridge, "echo 'table bridge outage { chain forward { type filter hook forward "
                     "priority 0; " +
                         rules + "}; }' | nft -f -");
}

pid_t Network::begin(const Outage &outage, double seconds) const
{
    begin(outage);
    return start_shell(bridge, "sleep " + std::to_string(seconds) + "; nft flush ruleset");
}

void Network::unplug(unsigned machine) const
{
    shell_in(bridge, "ip link set port" + std::to_string(machine) + " nomaster");
}

void Network::restore() const
{
    std::string script = "nft flush ruleset\n";
    for (size_t machine = 0; machine < machines.size(); machine++)
        script += "ip link set port" + std::to_string(machine) + " master bridge0\n";
    shell_in(bridge, script);
}
