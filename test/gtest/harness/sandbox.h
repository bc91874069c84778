/* Surroundings for a rank: namespaces, a network of machines, and refused system calls. */
#ifndef TEST_HARNESS_SANDBOX_H
#define TEST_HARNESS_SANDBOX_H

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

/* Whether this process may make machines and mount /dev/shm. It takes root. */
bool can_make_machines();
bool can_make_user_namespace();

/* These change the calling process, so they belong in Job::before or in a rank. */
void enter_user_namespace();
void become_user(unsigned uid);
void limit_locked_memory(size_t bytes); /* For root too. */
void refuse_system_call(long number, int error);
/* An empty /dev/shm and no System V segments, which other processes can then join. */
void own_shared_memory(size_t bytes);
void join_shared_memory(pid_t owner);

/* A file's text from `offset` on. */
std::string read_from(int fd, size_t offset = 0);
std::string read_file(const std::string &path);
/* The names in a directory, sorted. */
std::vector<std::string> list_directory(const std::string &path);

/* What this process holds of the library's shared memory. */
struct Segments {
    std::set<ino_t> inodes; /* Mapped or open. */
    size_t          mapped_bytes = 0;
};
Segments shared_segments();
size_t   open_descriptors();

/* Packets that the network drops: those between two machines that fit `match`, in nft's words. */
struct Drop {
    static constexpr unsigned ANY = ~0U;

    unsigned    from = ANY, to = ANY;
    std::string match;
};
using Outage = std::vector<Drop>;

/* Both ways, between two machines, or between one and all others. */
Outage outage_between(unsigned a, unsigned b = Drop::ANY, const std::string &match = "");

/* Runs a script on the caller's machine. */
void shell(const std::string &script);

/* A network namespace for each machine, joined by a bridge that has one of its own. */
class Network
{
public:
    Network(std::vector<unsigned> machine_of_rank, const std::string &script);
    Network(const Network &) = delete;
    ~Network();

    void enter(unsigned rank) const;

    /* Any rank may call these. Nothing tells the sender of a packet that is dropped. */
    void begin(const Outage &outage) const;
    /* The same for a while. Returns the pid of the child that ends it, for the caller to reap. */
    pid_t begin(const Outage &outage, double seconds) const;
    /* Takes a machine off the bridge, so that even ARP fails. */
    void unplug(unsigned machine) const;
    /* Undoes all of them. */
    void restore() const;

private:
    std::vector<unsigned> machine_of_rank;
    std::vector<int>      machines;
    int                   bridge;
};

#endif
