/* The root waits only in poll, so no connection can hold up another. A connection is unverified
 * until its first message has been decrypted. Until then it can do nothing but lose its place to a
 * newer one. The root prints nothing: its clients do. */
#include "nccl/bootstrap/root.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define ROOT_UNVERIFIED   128
#define ROOT_FIRST_MEMBER (ROOT_UNVERIFIED + ROOT_LISTENERS) /* In `polled`. */
#define ROOT_NAMED        8                                  /* Absent ranks in a message. */

typedef struct root_member {
    connection_t connection;
    bool         taken, posted;
} root_member_t;

typedef struct root {
    int          listeners[ROOT_LISTENERS]; /* Or -1. */
    uint8_t      secret[CONNECTION_SECRET_BYTES];
    connection_t unverified[ROOT_UNVERIFIED]; /* A ring. */
    unsigned     oldest;

    root_member_t *members; /* For each rank, once the first has said how many there are. */
    uint32_t       size, posted, gone, first_gone;
    struct pollfd *polled; /* The unverified connections, the listeners, and the members. */

    char      *all; /* The allgather under way. */
    size_t     bytes;
    payload_t *answer; /* Of the one before. */

    ucc_status_t status;
    char         error[256];
} root_t;

TUTTI_PRINTF(3, 4)
static void root_fail(root_t *root, ucc_status_t status, const char *format, ...)
{
    va_list args;
    if (root->status != UCC_OK)
        return;
    root->status = status;
    va_start(args, format);
    vsnprintf(root->error, sizeof(root->error), format, args);
    va_end(args);
}

static void root_no_memory(root_t *root)
{
    root_fail(root, UCC_ERR_NO_MEMORY, "the process that made the id is out of memory");
}

static void root_answer(root_t *root)
{
    free(root->answer); /* Each rank has posted since, so it has had all of that. */
    if (!(root->answer = payload_seal(root->all, root->size * root->bytes))) {
        root_no_memory(root);
        return;
    }
    for (root_member_t *member = root->members; member < root->members + root->size; member++) {
        member->posted = false;
        connection_send(&member->connection, (connection_header_t){0}, root->answer);
    }
    free(root->all);
    root->all    = NULL;
    root->posted = 0;
}

static void root_take_post(root_t *root, uint32_t rank)
{
    root_member_t *member = &root->members[rank];
    const size_t   bytes  = member->connection.header.bytes;
    if (!bytes) {
        root_fail(root, UCC_ERR_IO_ERROR, "rank %u could not start", rank);
    } else if (member->posted || (root->all && bytes != root->bytes)) {
        root_fail(root, ERROR_USAGE, "rank %u runs another version of Tutti", rank);
    } else if (!root->all && !(root->all = calloc(root->size, bytes))) {
        root_no_memory(root);
    } else {
        memcpy(root->all + rank * bytes, member->connection.body, bytes);
        root->bytes    = bytes;
        member->posted = true;
        if (++root->posted == root->size && !root->gone)
            root_answer(root);
    }
}

static bool root_make_members(root_t *root, uint32_t size)
{
    struct pollfd *polled = calloc(ROOT_FIRST_MEMBER + (size_t)size, sizeof(*polled));
    if (!polled || !(root->members = calloc(size, sizeof(*root->members)))) {
        free(polled);
        return false;
    }
    free(root->polled); /* What poll has put there, it will say again. */
    root->polled = polled;
    root->size   = size;
    for (uint32_t rank = 0; rank < size; rank++)
        root->members[rank].connection.fd = -1;
    return true;
}

static void root_admit(root_t *root, connection_t *connection)
{
    const uint32_t rank = connection->header.rank, size = connection->header.size;
    if (!root->members && !root_make_members(root, size)) {
        root_no_memory(root);
    } else if (size != root->size || rank >= size) {
        root_fail(root, ERROR_USAGE, "rank %u counts %u ranks, but another counts %u", rank, size,
                  root->size);
    } else if (root->members[rank].taken) {
        root_fail(root, ERROR_USAGE, "rank %u has come twice", rank);
    } else {
        root->members[rank] = (root_member_t){.connection = *connection, .taken = true};
        *connection         = (connection_t){.fd = -1};
        root_take_post(root, rank);
    }
}

static void root_serve_unverified(root_t *root, connection_t *connection)
{
    const connection_event_t event = connection_advance(connection, root->secret);
    if (event == CONNECTION_KEYED)
        connection_send(connection, (connection_header_t){0}, NULL);
    else if (event == CONNECTION_MESSAGE)
        root_admit(root, connection);
    else if (event != CONNECTION_WAITING)
        connection_close(connection);
}

static void root_serve_member(root_t *root, uint32_t rank)
{
    const connection_event_t event =
        connection_advance(&root->members[rank].connection, root->secret);
    if (event == CONNECTION_MESSAGE) {
        root_take_post(root, rank);
    } else if (event != CONNECTION_WAITING) {
        connection_close(&root->members[rank].connection);
        if (!root->gone++)
            root->first_gone = rank;
    }
}

/* Frees a descriptor. A client that this hits connects again. */
static bool root_evict(root_t *root)
{
    for (unsigned i = 0; i < ROOT_UNVERIFIED; i++) {
        connection_t *connection = &root->unverified[(root->oldest + i) % ROOT_UNVERIFIED];
        if (connection->fd >= 0) {
            connection_close(connection);
            return true;
        }
    }
    return false;
}

/* One at a time, so that the greetings of those before it go on in between. */
static void root_accept(root_t *root, int listener)
{
    const int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        connection_t *place = &root->unverified[root->oldest++ % ROOT_UNVERIFIED];
        connection_close(place);
        connection_open(place, fd, CONNECTION_ROOT);
    } else if ((errno == EMFILE || errno == ENFILE || errno == ENOMEM) && !root_evict(root)) {
        root_fail(root, UCC_ERR_NO_RESOURCE,
                  "the process that made the id cannot take another connection: %m");
    }
}

static void root_fail_departure(root_t *root)
{
    char     absent[ROOT_NAMED * 12 + 1] = "";
    unsigned named = 0, length = 0;
    for (uint32_t rank = 0; rank < root->size && named < ROOT_NAMED; rank++)
        if (!root->members[rank].taken)
            length += (unsigned)sprintf(absent + length, named++ ? ", %u" : " %u", rank);
    root_fail(root, UCC_ERR_IO_ERROR, "rank %u has given up or died%s%s", root->first_gone,
              named ? ", and still absent were:" : "", absent);
}

static void root_turn(root_t *root)
{
    for (unsigned i = 0; i < ROOT_UNVERIFIED; i++)
        root->polled[i] = connection_pollfd(&root->unverified[i]);
    for (unsigned i = 0; i < ROOT_LISTENERS; i++)
        root->polled[ROOT_UNVERIFIED + i] =
            (struct pollfd){.fd = root->listeners[i], .events = POLLIN};
    for (uint32_t rank = 0; rank < root->size; rank++)
        root->polled[ROOT_FIRST_MEMBER + rank] = connection_pollfd(&root->members[rank].connection);
    if (poll(root->polled, ROOT_FIRST_MEMBER + (nfds_t)root->size, -1) < 0) {
        if (errno != EINTR)
            root_fail(root, UCC_ERR_NO_RESOURCE,
                      "the process that made the id cannot watch %u ranks (ulimit -n): %m",
                      root->size);
        return;
    }
    for (uint32_t rank = 0; rank < root->size; rank++)
        if (root->polled[ROOT_FIRST_MEMBER + rank].revents)
            root_serve_member(root, rank);
    for (unsigned i = 0; i < ROOT_UNVERIFIED; i++)
        if (root->polled[i].revents)
            root_serve_unverified(root, &root->unverified[i]);
    for (unsigned i = 0; i < ROOT_LISTENERS; i++)
        if (root->polled[ROOT_UNVERIFIED + i].revents)
            root_accept(root, root->listeners[i]);
    if (root->gone && root->posted)
        root_fail_departure(root);
}

/* The text is short enough for any socket's buffer, and only a holder of the id can read it. */
static void root_hang_up(const root_t *root, connection_t *connection, const payload_t *text)
{
    if (text && connection->stage != CONNECTION_AT_NONCE && !connection_is_sending(connection)) {
        connection_send(connection, (connection_header_t){.status = root->status}, text);
        connection_advance(connection, root->secret);
    }
    connection_close(connection);
}

static void *root_run(void *state)
{
    root_t *root = state;
    while (root->status == UCC_OK && (!root->size || root->gone < root->size))
        root_turn(root);

    for (unsigned i = 0; i < ROOT_LISTENERS && root->listeners[i] >= 0; i++) {
        shutdown(root->listeners[i], SHUT_RDWR); /* Also for children that were forked since. */
        close(root->listeners[i]);
    }
    payload_t *text = root->status ? payload_seal(root->error, strlen(root->error)) : NULL;
    for (unsigned i = 0; i < ROOT_UNVERIFIED; i++)
        root_hang_up(root, &root->unverified[i], text);
    for (uint32_t rank = 0; rank < root->size; rank++)
        root_hang_up(root, &root->members[rank].connection, text);
    free(text);
    free(root->answer);
    free(root->all);
    free(root->members);
    free(root->polled);
    free(root);
    return NULL;
}

ucc_status_t root_start(const int *listeners, unsigned count,
                        const uint8_t secret[CONNECTION_SECRET_BYTES])
{
    root_t *root = calloc(1, sizeof(*root));
    if (!root || !(root->polled = calloc(ROOT_FIRST_MEMBER, sizeof(*root->polled)))) {
        free(root);
        return error_no_memory("a unique id");
    }
    for (unsigned i = 0; i < ROOT_LISTENERS; i++)
        root->listeners[i] = i < count ? listeners[i] : -1;
    memcpy(root->secret, secret, sizeof(root->secret));
    for (unsigned i = 0; i < ROOT_UNVERIFIED; i++)
        root->unverified[i].fd = -1;

    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, root_run, root))) {
        free(root->polled);
        free(root);
        return tutti_fail(UCC_ERR_NO_RESOURCE, "cannot start a unique id's thread: %m");
    }
    pthread_detach(thread);
    return UCC_OK;
}
