/* count_root RANKS runs a unique id's root in a process with few descriptors, and all its clients
 * in this one, over the loopback interface. It prints what the root has spent. */
#include "nccl/bootstrap/client.h"

#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROOT_DESCRIPTORS 300
#define ADDRESS_WORDS    200
/* One thread plays all clients, and could not answer more of them as promptly as real ones do. */
#define CLIENTS_AT_ONCE 64

typedef struct {
    unique_id_t id;
    atomic_bool ready;
    size_t      bytes, visits;
} shared_t;

static shared_t *shared;
static bool      is_root;

/* The linker puts these between the bootstrap and the C library. A sanitizer must see them too. */
#pragma GCC visibility push(default)
int                    __real_poll(struct pollfd *fds, nfds_t count, int milliseconds);
int                    __wrap_poll(struct pollfd *fds, nfds_t count, int milliseconds);
ssize_t                __real_send(int fd, const void *data, size_t bytes, int flags);
ssize_t                __wrap_send(int fd, const void *data, size_t bytes, int flags);
#pragma GCC visibility pop

int __wrap_poll(struct pollfd *fds, nfds_t count, int milliseconds)
{
    return is_root ? __real_poll(fds, count, milliseconds) : 0;
}

ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags)
{
    const ssize_t sent = __real_send(fd, data, bytes, flags);
    __atomic_add_fetch(&shared->bytes, sent > 0 ? (size_t)sent : 0, __ATOMIC_RELAXED);
    if (is_root && bytes == CONNECTION_NONCE_BYTES)
        shared->visits++;
    return sent;
}

/* The process ends with the root's thread. */
static void be_root(void)
{
    is_root = true;
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){ROOT_DESCRIPTORS, ROOT_DESCRIPTORS}) < 0 ||
        id_create("=lo", &shared->id) != UCC_OK)
        _exit(1);
    shared->ready = true;
    pthread_exit(NULL);
}

/* Returns whether it has its answer, and then closes it. */
static bool advance(client_t *client)
{
    uint32_t           address[ADDRESS_WORDS] = {client->rank};
    const void        *next;
    size_t             bytes;
    const ucc_status_t status = client_exchange(client, address, sizeof(address), &next, &bytes);
    if (status == UCC_INPROGRESS)
        return false;
    address[0] = client->wanted;
    if (status != UCC_OK || bytes != sizeof(address) || memcmp(next, address, bytes) != 0)
        errx(1, "rank %u has not got the next one's address", client->rank);
    client_close(client);
    client->size = 0;
    return true;
}

static void be_clients(uint32_t size)
{
    client_t *clients = calloc(size, sizeof(*clients));
    if (!clients || id_check(&shared->id) != UCC_OK)
        errx(1, "cannot make %u clients", size);
    for (uint32_t rank = 0; rank < size; rank++) {
        clients[rank] =
            (client_t){.id = shared->id, .rank = rank, .size = size, .wanted = (rank + 1) % size};
        client_open(&clients[rank]);
    }
    for (uint32_t served = 0, greeting = 0; served < size;) {
        const double now = tutti_now();
        for (client_t *client = clients; client < clients + size; client++) {
            const bool connected = client->connection.fd >= 0;
            if (!client->size ||
                (!connected && (now < client->back_at || greeting == CLIENTS_AT_ONCE)))
                continue;
            greeting -= connected && !client->verified;
            served += advance(client);
            greeting += client->connection.fd >= 0 && !client->verified;
        }
    }
    free(clients);
}

int main(int argc, char **argv)
{
    const uint32_t size = argc == 2 ? (uint32_t)strtoul(argv[1], NULL, 10) : 0;
    struct rusage  usage;
    int            status;
    if (!size)
        errx(2, "expected: RANKS");
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const pid_t root = shared == MAP_FAILED ? -1 : fork();
    if (root < 0)
        err(1, "cannot start the root");
    if (root == 0)
        be_root();
    while (!shared->ready) {
        if (waitpid(root, &status, WNOHANG))
            errx(1, "the root has not started");
    }
    const double start = tutti_now();
    be_clients(size);
    const double seconds = tutti_now() - start;
    if (wait4(root, &status, 0, &usage) != root || status)
        errx(1, "the root has failed");
    printf("seconds %.2f\nvisits %zu\nbytes %zu\nresident %ld\n", seconds, shared->visits,
           shared->bytes, usage.ru_maxrss * 1024);
    return 0;
}
