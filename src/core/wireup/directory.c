/* A difference is a list of runs. Each has a byte that counts the equal bytes before it, one that
 * counts its own, and those. Two zeroes end the list. */
#include "core/wireup/directory.h"

#include "core/wireup/transport.h"

#include <stdlib.h>
#include <string.h>

#define DIRECTORY_ADDRESS_BYTES   (64U << 10) /* The longest. Real ones have a few hundred. */
#define DIRECTORY_LANDMARK_PERIOD 256
#define DIRECTORY_RUN_HEAD        2

static ucc_status_t directory_no_memory(const tutti_directory_t *directory)
{
    return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for %u contacts", directory->size);
}

static ucc_status_t directory_refuse(void)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM,
                      "a member's address is damaged, or longer than %u bytes",
                      DIRECTORY_ADDRESS_BYTES);
}

/* ---- Differences ---- */

static uint8_t directory_byte(const tutti_address_t *address, size_t at)
{
    return at < address->bytes ? ((const uint8_t *)address)[at] : 0;
}

/* Whether a run that has come to `at` should go on. A new one costs as much as two equal bytes. */
static bool directory_differs_soon(const tutti_address_t *from, const tutti_address_t *to,
                                   size_t at)
{
    return directory_byte(from, at) != directory_byte(to, at) ||
           directory_byte(from, at + 1) != directory_byte(to, at + 1);
}

/* Returns the end of the difference. It takes at most twice the longer address. */
static uint8_t *directory_encode(const tutti_address_t *from, const tutti_address_t *to,
                                 uint8_t *out)
{
    size_t end = MAX(from->bytes, to->bytes);
    while (end && directory_byte(from, end - 1) == directory_byte(to, end - 1))
        end--;
    for (size_t at = 0; at < end;) {
        uint8_t equal = 0, count = 0;
        for (; equal < UINT8_MAX && directory_byte(from, at) == directory_byte(to, at); at++)
            equal++;
        for (; count < UINT8_MAX && at < end && directory_differs_soon(from, to, at); at++)
            out[DIRECTORY_RUN_HEAD + count++] = directory_byte(to, at);
        out[0] = equal;
        out[1] = count;
        out += DIRECTORY_RUN_HEAD + count;
    }
    out[0] = out[1] = 0;
    return out + DIRECTORY_RUN_HEAD;
}

/* Turns `decoded` into the next entry. Returns the difference's end, or NULL if it is damaged. */
static const uint8_t *directory_apply(tutti_directory_t *directory, const uint8_t *in,
                                      const uint8_t *end)
{
    directory->at++;
    for (size_t at = 0; end - in >= DIRECTORY_RUN_HEAD;) {
        const uint8_t equal = in[0], count = in[1];
        in += DIRECTORY_RUN_HEAD;
        if (!equal && !count)
            return in;
        if (count > end - in || (at += equal) + count > DIRECTORY_ADDRESS_BYTES)
            break;
        memcpy((uint8_t *)directory->decoded + at, in, count);
        in += count;
        at += count;
        directory->longest = (uint32_t)MAX(directory->longest, at);
    }
    return NULL;
}

static const tutti_address_t *directory_decode(tutti_directory_t *directory, uint32_t entry)
{
    const uint32_t first = entry - entry % DIRECTORY_LANDMARK_PERIOD;
    if (directory->at < first || directory->at > entry) {
        const tutti_address_t *landmark = directory->landmarks[first / DIRECTORY_LANDMARK_PERIOD];
        memset(directory->decoded, 0, directory->longest);
        memcpy(directory->decoded, landmark, landmark->bytes);
        directory->at = first;
    }
    while (directory->at < entry)
        directory_apply(directory, directory->differences + directory->contacts[directory->at].end,
                        directory->differences + directory->contacts[directory->at + 1].end);
    return directory->decoded;
}

/* ---- Growing ---- */

static bool directory_is_like(const tutti_address_t *ours, const tutti_address_t *its)
{
    const tutti_address_entry_t *a = (const void *)(ours + 1), *b = (const void *)(its + 1);
    bool like = ours->n_tls == its->n_tls && ours->hierarchy == its->hierarchy;
    for (unsigned i = 0; like && i < ours->n_tls; i++)
        like = a[i].name == b[i].name && a[i].tune == b[i].tune;
    return like;
}

/* Lists `decoded` as the next entry. A context with a remote member always has a remote peer. */
static ucc_status_t directory_list(tutti_directory_t *directory, size_t end)
{
    ucc_context_h          context = directory->context;
    const tutti_address_t *address = directory->decoded;
    const uint32_t         entry   = directory->count;

    if (!tutti_address_is_sound(address, DIRECTORY_ADDRESS_BYTES))
        return directory_refuse();
    directory->longest = MAX(directory->longest, address->bytes);
    if ((address->machine == context->address->machine || SLIST_EMPTY(&context->remote) ||
         !directory_is_like(context->address, address)) &&
        !tutti_proc_add(context, address))
        return directory_no_memory(directory);
    if (entry % DIRECTORY_LANDMARK_PERIOD == 0) {
        tutti_address_t *copy = malloc(address->bytes);
        if (!copy)
            return directory_no_memory(directory);
        directory->landmarks[entry / DIRECTORY_LANDMARK_PERIOD] =
            memcpy(copy, address, address->bytes);
    }
    directory->contacts[directory->count++] = (tutti_contact_t){address->id, address->machine, end};
    return UCC_OK;
}

ucc_status_t tutti_directory_extend(tutti_directory_t *directory, const void *excerpt, size_t bytes)
{
    const size_t start  = directory->contacts[directory->count - 1].end;
    uint8_t     *grown  = realloc(directory->differences, start + bytes + 1);
    ucc_status_t status = UCC_OK;
    if (!grown)
        return directory_no_memory(directory);
    directory->differences = grown;
    const uint8_t *in = memcpy(grown + start, excerpt, bytes), *end = in + bytes;

    directory_decode(directory, directory->count - 1);
    while (in < end && status == UCC_OK)
        status = directory->count < directory->size && (in = directory_apply(directory, in, end))
                     ? directory_list(directory, (size_t)(in - grown))
                     : directory_refuse();
    return status;
}

ucc_status_t tutti_directory_add(tutti_directory_t *directory, const void *address, size_t bytes)
{
    if (bytes > DIRECTORY_ADDRESS_BYTES || bytes < sizeof(tutti_address_t))
        return directory_refuse();
    const tutti_address_t *last    = directory_decode(directory, directory->count - 1);
    tutti_address_t       *aligned = malloc(bytes + 2 * MAX(bytes, last->bytes));
    if (!aligned)
        return directory_no_memory(directory);
    uint8_t           *difference = mempcpy(aligned, address, bytes);
    const ucc_status_t status =
        tutti_address_is_sound(aligned, bytes)
            ? tutti_directory_extend(
                  directory, difference,
                  (size_t)(directory_encode(last, aligned, difference) - difference))
            : directory_refuse();
    free(aligned);
    return status;
}

tutti_directory_t *tutti_directory_new(ucc_context_h context, uint32_t size)
{
    tutti_directory_t *directory = calloc(1, sizeof(*directory) + size * sizeof(tutti_contact_t));
    if (!directory)
        return NULL;
    LIST_INSERT_HEAD(&context->directories, directory, entry);
    directory->context   = context;
    directory->users     = 1;
    directory->size      = size;
    directory->landmarks = calloc(howmany(size, DIRECTORY_LANDMARK_PERIOD), sizeof(void *));
    directory->decoded   = calloc(1, MAX(DIRECTORY_ADDRESS_BYTES, context->address->bytes));
    directory->nobody    = tutti_proc_new_lost(context);
    if (directory->landmarks && directory->decoded && directory->nobody) {
        memcpy(directory->decoded, context->address, context->address->bytes);
        if (directory_list(directory, 0) == UCC_OK)
            return directory;
    }
    tutti_directory_release(directory);
    return NULL;
}

void tutti_directory_release(tutti_directory_t *directory)
{
    if (!directory || --directory->users)
        return;
    LIST_REMOVE(directory, entry);
    for (uint32_t i = 0;
         directory->landmarks && i < howmany(directory->count, DIRECTORY_LANDMARK_PERIOD); i++)
        free(directory->landmarks[i]);
    free(directory->landmarks);
    free(directory->differences);
    free(directory->decoded);
    free(directory->nobody);
    free(directory);
}

/* ---- Reading ---- */

const void *tutti_directory_excerpt(const tutti_directory_t *directory, uint32_t count,
                                    size_t *bytes)
{
    *bytes = directory->contacts[count].end;
    return directory->differences;
}

tutti_proc_t *tutti_directory_proc(tutti_directory_t *directory, uint32_t entry)
{
    ucc_context_h context = directory->context;
    if (entry >= directory->count)
        return NULL;
    tutti_proc_t *proc = tutti_proc_find(context, directory->contacts[entry].id);
    if (proc || (proc = tutti_proc_add(context, directory_decode(directory, entry))))
        return proc;
    context->messages.lost = true; /* That ends the calls which needed it. */
    return directory->nobody;
}

tutti_proc_t *tutti_directories_find(ucc_context_h context, uint64_t id)
{
    tutti_proc_t      *proc = tutti_proc_find(context, id);
    tutti_directory_t *directory;
    LIST_FOREACH (directory, &context->directories, entry) {
        for (uint32_t entry = 0; entry < directory->count && !proc; entry++) {
            if (directory->contacts[entry].id == id)
                proc = tutti_proc_add(context, directory_decode(directory, entry));
        }
    }
    return proc;
}
