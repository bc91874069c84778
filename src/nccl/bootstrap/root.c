/* The root waits only in poll, so no connection can hold up another. A connection is unverified
 * until its first message has been decrypted. Until then it can do nothing but lose its place to a
 * newer one. The first ranks keep their connections while they wait. The others are told when to
 * come back, so no job needs more descriptors. The root prints nothing: its clients do. */
#include "nccl/bootstrap/root.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define ROOT_PASSING     128 /* Connections that are unverified, or are being answered. */
#define ROOT_HELD        128
#define ROOT_CONNECTIONS (ROOT_PASSING + ROOT_HELD)
#define ROOT_NAMED       8 /* Absent ranks in a message. */

/* A pause is this long for each rank of the job, which is a few times what a visit costs us. */
#define ROOT_PAUSE_SECONDS_A_RANK 200e-6
/* A rank that is back this much later than it was told has given up or died. */
#define ROOT_OVERDUE_SECONDS 10.0
#define ROOT_LOOK_SECONDS    1.0

typedef enum { MEMBER_ABSENT, MEMBER_HELD, MEMBER_AWAY, MEMBER_DONE } root_member_state_t;

typedef struct root_member {
    root_member_state_t state;
    uint32_t            token;
    float               due; /* Of one that is away, in seconds since the root's start. */
    payload_t          *payload;
} root_member_t;

typedef struct root_visit {
    connection_t   connection;
    root_member_t *member;   /* Once it has been admitted. */
    bool           answered; /* It is closed once that has been sent. */
    bool           final;    /* The answer is other than a pause. */
} root_visit_t;

typedef struct root {
    int          listeners[ROOT_LISTENERS]; /* Or -1. */
    uint8_t      secret[CONNECTION_SECRET_BYTES];
    root_visit_t visits[ROOT_CONNECTIONS]; /* The passing ones are a ring. */
    unsigned     oldest, held;

    root_member_t *members; /* For each rank, once the first has said how many there are. */
    uint32_t       size, come, done;
    double         started_at, look_at;

    ucc_status_t status;
    payload_t   *error;
} root_t;

TUTTI_PRINTF(3, 4)
static void root_fail(root_t *root, ucc_status_t status, const char *format, ...)
{
    char    text[256];
    va_list args;
    if (root->status != UCC_OK)
        return;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    root->status = status;
    root->error  = payload_seal(text, strlen(text));
}

static void root_no_memory(root_t *root)
{
    root_fail(root, UCC_ERR_NO_MEMORY, "the process that made the id is out of memory");
}

static double root_pause(const root_t *root)
{
    return root->size * ROOT_PAUSE_SECONDS_A_RANK;
}

/* ---- Members ---- */

static void root_finish(root_t *root, root_member_t *member)
{
    root->done += member->state != MEMBER_DONE;
    member->state = MEMBER_DONE;
}

/* Once all have come, the team's creation finds a death itself. */
static void root_lose(root_t *root, root_member_t *member)
{
    char     absent[ROOT_NAMED * 12 + 1] = "";
    unsigned named = 0, length = 0;
    root_finish(root, member);
    for (uint32_t rank = 0; rank < root->size && named < ROOT_NAMED && !root->status; rank++)
        if (root->members[rank].state == MEMBER_ABSENT)
            length += (unsigned)sprintf(absent + length, named++ ? ", %u" : " %u", rank);
    if (named)
        root_fail(root, UCC_ERR_IO_ERROR, "rank %td has given up or died, and still absent were:%s",
                  member - root->members, absent);
}

/* Returns NULL after a fault. */
static root_member_t *root_admit(root_t *root, const connection_t *connection)
{
    const connection_header_t *header = &connection->header;
    if (!root->members && (root->members = calloc(header->size, sizeof(*root->members))))
        root->size = header->size;
    if (!root->members) {
        root_no_memory(root);
        return NULL;
    }
    if (header->size != root->size || header->rank >= root->size || header->wanted >= root->size) {
        root_fail(root, ERROR_USAGE, "rank %u counts %u ranks, but another counts %u", header->rank,
                  header->size, root->size);
        return NULL;
    }
    root_member_t *member = &root->members[header->rank];
    if (member->state != MEMBER_ABSENT) {
        if (member->token == header->token)
            return member;
        root_fail(root, ERROR_USAGE, "rank %u has come twice", header->rank);
        return NULL;
    }
    *member = (root_member_t){MEMBER_AWAY, header->token, INFINITY,
                              header->bytes ? payload_seal(connection->body, header->bytes) : NULL};
    root->come++;
    if (!header->bytes)
        root_fail(root, UCC_ERR_IO_ERROR, "rank %u could not start", header->rank);
    else if (!member->payload)
        root_no_memory(root);
    return member;
}

static void root_look_for_overdue(root_t *root)
{
    const double now = tutti_now();
    if (now < root->look_at)
        return;
    root->look_at = now + ROOT_LOOK_SECONDS;
    for (root_member_t *member = root->members; member < root->members + root->size; member++) {
        if (member->state == MEMBER_AWAY && now - root->started_at > member->due)
            root_lose(root, member);
    }
}

/* ---- Connections ---- */

static void root_close(root_t *root, root_visit_t *visit)
{
    root_member_t *member = visit->member;
    if (member && visit->final && !connection_is_sending(&visit->connection))
        root_finish(root, member);
    else if (member && member->state == MEMBER_HELD)
        root_lose(root, member);
    else if (member)
        member->due =
            (float)(tutti_now() - root->started_at + root_pause(root) + ROOT_OVERDUE_SECONDS);
    connection_close(&visit->connection);
    *visit = (root_visit_t){.connection = visit->connection};
}

static void root_flush(root_t *root, root_visit_t *visit)
{
    if (connection_advance(&visit->connection, root->secret) != CONNECTION_WAITING ||
        !connection_is_sending(&visit->connection))
        root_close(root, visit);
}

static bool root_can_answer(const root_t *root)
{
    return root->status != UCC_OK || (root->size && root->come == root->size);
}

static void root_answer(root_t *root, root_visit_t *visit)
{
    connection_header_t header  = {.status = root->status};
    const payload_t    *payload = root->error;
    visit->answered             = true;
    if (!(visit->final = root_can_answer(root)))
        header = (connection_header_t){.status   = UCC_INPROGRESS,
                                       .pause_ms = (uint32_t)(1e3 * root_pause(root))};
    else if (root->status == UCC_OK)
        payload = root->members[visit->connection.header.wanted].payload;
    connection_send(&visit->connection, header, payload);
    root_flush(root, visit);
}

static void root_take_post(root_t *root, root_visit_t *visit)
{
    visit->member = root_admit(root, &visit->connection);
    if (root_can_answer(root) || root->held == ROOT_HELD) {
        root_answer(root, visit);
        return;
    }
    visit->member->state                      = MEMBER_HELD;
    root->visits[ROOT_PASSING + root->held++] = *visit;
    *visit                                    = (root_visit_t){.connection.fd = -1};
}

static void root_serve(root_t *root, root_visit_t *visit)
{
    if (visit->answered) {
        root_flush(root, visit);
        return;
    }
    const connection_event_t event = connection_advance(&visit->connection, root->secret);
    if (event == CONNECTION_KEYED)
        connection_send(&visit->connection, (connection_header_t){0}, NULL);
    else if (event == CONNECTION_MESSAGE && !visit->member)
        root_take_post(root, visit);
    else if (event != CONNECTION_WAITING)
        root_close(root, visit);
}

/* Frees a descriptor. A client that this hits connects again. */
static bool root_evict(root_t *root)
{
    for (unsigned i = 0; i < ROOT_PASSING; i++) {
        root_visit_t *visit = &root->visits[(root->oldest + i) % ROOT_PASSING];
        if (visit->connection.fd >= 0) {
            root_close(root, visit);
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
        root_visit_t *place = &root->visits[root->oldest++ % ROOT_PASSING];
        root_close(root, place);
        connection_open(&place->connection, fd, CONNECTION_ROOT);
    } else if ((errno == EMFILE || errno == ENFILE || errno == ENOMEM) && !root_evict(root)) {
        root_fail(root, UCC_ERR_NO_RESOURCE,
                  "the process that made the id cannot take another connection: %m");
    }
}

/* Returns false if it cannot go on. */
static bool root_turn(root_t *root)
{
    struct pollfd polled[ROOT_LISTENERS + ROOT_CONNECTIONS];
    root_visit_t *visits[ROOT_CONNECTIONS];
    unsigned      count = 0;

    for (unsigned i = 0; i < ROOT_LISTENERS; i++)
        polled[i] = (struct pollfd){.fd = root->listeners[i], .events = POLLIN};
    for (root_visit_t *visit = root->visits; visit < root->visits + ROOT_CONNECTIONS; visit++) {
        if (visit->connection.fd >= 0) {
            polled[ROOT_LISTENERS + count] = connection_pollfd(&visit->connection);
            visits[count++]                = visit;
        }
    }
    if (poll(polled, ROOT_LISTENERS + count, root->size ? (int)(1e3 * ROOT_LOOK_SECONDS) : -1) < 0)
        return errno == EINTR;
    for (unsigned i = 0; i < count; i++)
        if (polled[ROOT_LISTENERS + i].revents)
            root_serve(root, visits[i]);
    for (unsigned i = 0; i < ROOT_LISTENERS; i++)
        if (polled[i].revents)
            root_accept(root, root->listeners[i]);
    root_look_for_overdue(root);
    for (unsigned i = 0; i < root->held && root_can_answer(root); i++) {
        root_visit_t *visit = &root->visits[ROOT_PASSING + i];
        if (visit->member && !visit->answered)
            root_answer(root, visit);
    }
    return true;
}

static void *root_run(void *state)
{
    root_t *root = state;
    while ((!root_can_answer(root) || root->done < root->come) && root_turn(root))
        ;
    for (unsigned i = 0; i < ROOT_LISTENERS && root->listeners[i] >= 0; i++) {
        shutdown(root->listeners[i], SHUT_RDWR); /* Also for children that were forked since. */
        close(root->listeners[i]);
    }
    /* The text is short enough for any socket's buffer, and only a holder of the id can read it. */
    for (root_visit_t *visit = root->visits; visit < root->visits + ROOT_CONNECTIONS; visit++) {
        if (root->error && visit->connection.stage != CONNECTION_AT_NONCE &&
            !connection_is_sending(&visit->connection))
            root_answer(root, visit);
        connection_close(&visit->connection);
    }
    for (uint32_t rank = 0; rank < root->size; rank++)
        free(root->members[rank].payload);
    free(root->members);
    free(root->error);
    free(root);
    return NULL;
}

ucc_status_t root_start(const int *listeners, unsigned count,
                        const uint8_t secret[CONNECTION_SECRET_BYTES])
{
    root_t *root = calloc(1, sizeof(*root));
    if (!root)
        return error_no_memory("a unique id");
    root->started_at = tutti_now();
    for (unsigned i = 0; i < ROOT_LISTENERS; i++)
        root->listeners[i] = i < count ? listeners[i] : -1;
    memcpy(root->secret, secret, sizeof(root->secret));
    for (unsigned i = 0; i < ROOT_CONNECTIONS; i++)
        root->visits[i].connection.fd = -1;

    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, root_run, root))) {
        free(root);
        return tutti_fail(UCC_ERR_NO_RESOURCE, "cannot start a unique id's thread: %m");
    }
    pthread_detach(thread);
    return UCC_OK;
}
