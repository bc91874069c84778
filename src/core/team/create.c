/* The calls that start a team: each finds out who the members are, in its own way. */
#include "core/coll/open_mpi.h"
#include "core/coll/schedule.h"
#include "core/fault/watchdog.h"
#include "core/team/ring.h"
#include "core/team/setup.h"
#include "utils/hash.h"

#include <stdlib.h>

#define MEMBERS_HAS(params, field) ((params)->mask & UCC_TEAM_PARAM_FIELD_##field)

static ucc_status_t members_no_memory(uint64_t size)
{
    return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a team of %lu", size);
}

static ucc_status_t members_count(const ucc_team_params_t *params, uint64_t *size)
{
    const bool     given[] = {MEMBERS_HAS(params, TEAM_SIZE), MEMBERS_HAS(params, OOB),
                              MEMBERS_HAS(params, EP_MAP)};
    const uint64_t sizes[] = {given[0] ? params->team_size : 0,
                              given[1] ? params->oob.n_oob_eps : 0,
                              given[2] ? params->ep_map.ep_num : 0};
    *size = MAX(sizes[0], MAX(sizes[1], sizes[2]));
    for (int i = 0; i < 3; i++) {
        if (given[i] && sizes[i] != *size)
            return tutti_fail(UCC_ERR_INVALID_PARAM,
                              "a team's team_size, oob and ep_map give both %lu and %lu members",
                              sizes[i], *size);
    }
    if (!*size || *size > TUTTI_MAX_RANKS)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "a team needs team_size, oob or ep_map, with 1 to %u members, not %lu",
                          TUTTI_MAX_RANKS, *size);
    return MEMBERS_HAS(params, OOB) ? tutti_oob_check(&params->oob) : UCC_OK;
}

/* The context endpoint of a rank, or UINT64_MAX where the map is malformed. */
static uint64_t members_endpoint(const ucc_team_params_t *params, uint32_t rank)
{
    const ucc_ep_map_t *map = &params->ep_map;
    if (!MEMBERS_HAS(params, EP_MAP))
        return MEMBERS_HAS(params, EP_LIST) && params->ep_list ? params->ep_list[rank] : rank;
    switch (map->type) {
    case UCC_EP_MAP_FULL:
        return rank;
    case UCC_EP_MAP_STRIDED:
        return map->strided.start + rank * (uint64_t)map->strided.stride;
    case UCC_EP_MAP_ARRAY:
        if (map->array.map && map->array.elem_size == sizeof(uint32_t))
            return ((const uint32_t *)map->array.map)[rank];
        if (map->array.map && map->array.elem_size == sizeof(uint64_t))
            return ((const uint64_t *)map->array.map)[rank];
        return UINT64_MAX;
    case UCC_EP_MAP_CB:
        return map->cb.cb ? map->cb.cb(rank, map->cb.cb_ctx) : UINT64_MAX;
    default:
        return UINT64_MAX;
    }
}

static ucc_status_t members_from_map(ucc_team_h team, const ucc_team_params_t *params)
{
    ucc_context_h context = team->context;
    if (!context->endpoints && team->size == 1) {
        team->members[0].proc = context->self;
        return UCC_OK;
    }
    if (!context->endpoints)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "a team of %u needs an out-of-band allgather, its own or its context's",
                          team->size);
    team->rank = TUTTI_NO_RANK;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        const uint64_t endpoint = members_endpoint(params, rank);
        if (endpoint >= context->n_endpoints)
            return tutti_fail(UCC_ERR_INVALID_PARAM,
                              "the team's map gives rank %u none of the context's %u endpoints",
                              rank, context->n_endpoints);
        if ((team->members[rank].proc = context->endpoints[endpoint]) != context->self)
            continue;
        if (team->rank != TUTTI_NO_RANK)
            return tutti_fail(UCC_ERR_INVALID_PARAM, "the team's map names this context twice");
        team->rank = rank;
    }
    if (team->rank == TUTTI_NO_RANK)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "the team's map leaves out this context");
    return UCC_OK;
}

static uint64_t members_key(const ucc_team_params_t *params)
{
    return MEMBERS_HAS(params, ID) ? tutti_hash(1, params->id) : 0;
}

static bool members_come_by_oob(ucc_context_h context, const ucc_team_params_t *params)
{
    return MEMBERS_HAS(params, OOB) && !(MEMBERS_HAS(params, EP_MAP) && context->endpoints);
}

/* There is no memory for the team, but the others must not wait for us. */
static void members_stand_down(ucc_context_h context, const ucc_team_params_t *params,
                               uint32_t size)
{
    uint64_t key = members_key(params);
    if (members_come_by_oob(context, params)) /* Its deadline ends their wait. */
        return;
    for (uint32_t rank = 0; rank < size; rank++) {
        const uint64_t endpoint = members_endpoint(params, rank);
        if (endpoint >= context->n_endpoints)
            return;
        key = tutti_hash(key, context->endpoints[endpoint]->id);
        tutti_setup_excuse(context->endpoints[endpoint]);
    }
    tutti_setup_note_failure(context, key);
}

static ucc_status_t members_from_params(ucc_team_h team, const ucc_team_params_t *params)
{
    tutti_setup_t *setup = team->setup;
    if (members_come_by_oob(team->context, params)) {
        setup->step = TUTTI_SETUP_OOB;
        setup->oob  = (tutti_oob_t){.coll = params->oob, .nonce = ++team->context->n_teams_made};
        team->rank  = params->oob.oob_ep;
    } else if (members_from_map(team, params) != UCC_OK) {
        return UCC_ERR_INVALID_PARAM;
    }
    team->roots_are_endpoints = tutti_open_mpi_is_shmem(team->context);
    setup->recurs             = setup->step != TUTTI_SETUP_OOB && team->size > 1;
    setup->key                = members_key(params);
    setup->ep                 = MEMBERS_HAS(params, EP) ? params->ep : team->rank;
    if (MEMBERS_HAS(params, ORDERING))
        team->ordering = params->ordering;
    if (MEMBERS_HAS(params, OUTSTANDING_COLLS))
        team->outstanding_colls = params->outstanding_colls;
    if (MEMBERS_HAS(params, EP_RANGE))
        team->ep_range = params->ep_range;
    if (MEMBERS_HAS(params, SYNC_TYPE))
        team->sync_type = params->sync_type;
    if (MEMBERS_HAS(params, MEM_PARAMS))
        team->mem_params = params->mem_params;
    return UCC_OK;
}

ucc_status_t ucc_team_create_post(ucc_context_h *contexts, uint32_t num_contexts,
                                  const ucc_team_params_t *params, ucc_team_h *result)
{
    uint64_t size;
    if (!contexts || !num_contexts || !*contexts || !params || !result)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_team_create_post: an argument is NULL or 0");
    if (num_contexts > 1)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED, "a team has one context, not %u", num_contexts);
    if (tutti_mask_check("ucc_team_create_post: mask", params->mask,
                         TUTTI_BITS_UP_TO(UCC_TEAM_PARAM_FIELD_FLAGS)) != UCC_OK)
        return UCC_ERR_NOT_SUPPORTED;
    if (tutti_mask_check("ucc_team_create_post: flags",
                         MEMBERS_HAS(params, FLAGS) ? params->flags : 0,
                         TUTTI_BITS_UP_TO(UCC_TEAM_FLAG_COLL_WORK_BUFFER)) != UCC_OK)
        return UCC_ERR_NOT_SUPPORTED;
    ucc_status_t status = members_count(params, &size);
    if (status != UCC_OK)
        return status;

    const bool hollow = tutti_under_open_mpi(*contexts) && tutti_open_mpi_spans_jobs(params);
    tutti_context_lock(*contexts);
    ucc_team_h team = tutti_team_new(*contexts, hollow ? 1 : (uint32_t)size);
    if (!team) {
        status = members_no_memory(size);
        members_stand_down(*contexts, params, (uint32_t)size);
    } else if (hollow) {
        tutti_log(TUTTI_LOG_INFO, "a communicator that spans several jobs is left to Open MPI");
        team->members[0].proc = team->context->self;
        team->status          = UCC_ERR_NOT_SUPPORTED;
        *result               = team;
    } else if ((status = members_from_params(team, params)) != UCC_OK) {
        tutti_team_retire(team);
    } else {
        tutti_team_wake(team);
        *result = team;
    }
    tutti_context_unlock(*contexts);
    return tutti_open_mpi_guard(&(*contexts)->lib->variables, status);
}

/* The client's allgather is polled only from here, and never from progress, which it may call. */
static void members_from_oob(ucc_team_h team)
{
    ucc_context_h  context = team->context;
    tutti_setup_t *setup   = team->setup;

    tutti_context_unlock(context);
    ucc_status_t status =
        tutti_oob_exchange(&setup->oob, context->address, context->settings->setup_timeout);
    tutti_context_lock(context);
    if (team->status != UCC_INPROGRESS) /* Another thread has aborted it. */
        return;
    for (uint32_t rank = 0; rank < team->size && status == UCC_OK; rank++)
        status = tutti_oob_proc(&setup->oob, context, rank, &team->members[rank].proc);
    if (status < 0) {
        tutti_setup_fail(team, status);
    } else if (status == UCC_OK) {
        setup->key  = tutti_hash(setup->key, setup->oob.nonce);
        setup->step = TUTTI_SETUP_COMPARE;
    }
}

ucc_status_t tutti_team_ring_post(ucc_context_h context, const tutti_ring_t *ring,
                                  ucc_team_h *result)
{
    if (!context || !ring || !result || !ring->exchange || !ring->id || ring->rank >= ring->size ||
        ring->size > TUTTI_MAX_RANKS)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: it takes no NULL, an id that is not 0, and a rank below a size of "
                          "at most %u",
                          __func__, TUTTI_MAX_RANKS);

    tutti_context_lock(context);
    ucc_team_h team = tutti_team_new(context, ring->size);
    if (team && !(team->directory = tutti_directory_new(context, ring->size))) {
        tutti_team_retire(team);
        team = NULL;
    }
    if (team) {
        for (uint32_t entry = 0; entry < ring->size; entry++)
            team->members[(ring->rank + entry) % ring->size].entry = entry;
        team->rank               = ring->rank;
        team->setup->ep          = ring->rank;
        team->setup->step        = TUTTI_SETUP_OOB;
        team->setup->ring.params = *ring;
        team->setup->key = team->setup->attempt = ring->id;
        team->setup->oob.deadline               = tutti_now() + context->settings->setup_timeout;
        tutti_team_wake(team);
        *result = team;
    }
    tutti_context_unlock(context);
    return team ? UCC_OK : members_no_memory(ring->size);
}

/* The client's exchange, like its allgather, is never polled from progress. */
static void members_from_ring(ucc_team_h team)
{
    ucc_context_h       context = team->context;
    const tutti_ring_t *ring    = &team->setup->ring.params;
    const void         *next    = NULL;
    size_t              bytes   = 0;

    tutti_context_unlock(context);
    ucc_status_t status =
        ring->exchange(ring->arg, context->address, context->address->bytes, &next, &bytes);
    tutti_context_lock(context);
    if (team->status != UCC_INPROGRESS || (status > 0 && tutti_now() < team->setup->oob.deadline))
        return;
    if (status > 0)
        status = tutti_fail(UCC_ERR_TIMED_OUT,
                            "rank %u of %u has not met the others after %g s (UCC_SETUP_TIMEOUT): "
                            "one of them has died or never called",
                            ring->rank, ring->size, context->settings->setup_timeout);
    else if (status < 0)
        tutti_fail(status, "the client's exchange failed: %s", ucc_status_string(status));
    else
        status = tutti_ring_start(team, next, bytes);
    if (status == UCC_OK)
        team->setup->step = TUTTI_SETUP_RING;
    else
        tutti_setup_fail(team, status);
}

ucc_status_t ucc_team_create_test(ucc_team_h team)
{
    if (!team || !team->context)
        return tutti_team_refuse(team, "ucc_team_create_test");
    ucc_context_h context = team->context;

    tutti_context_lock(context);
    if (team->status == UCC_INPROGRESS && team->setup->step == TUTTI_SETUP_OOB)
        (team->setup->ring.params.exchange ? members_from_ring : members_from_oob)(team);
    tutti_context_unlock(context);
    ucc_context_progress(context);
    tutti_context_lock(context);
    const ucc_status_t status = team->status;
    if (status < 0 && team->setup)
        tutti_error_restore(team->setup->error);
    else if (status < 0)
        tutti_detector_explain(team);
    const bool hollow = status < 0 && tutti_open_mpi_is_hollow(team);
    tutti_context_unlock(context);
    return hollow ? UCC_OK : tutti_open_mpi_guard(&context->lib->variables, status);
}

static void members_inherit(ucc_team_h team, uint32_t rank, ucc_team_h parent, uint32_t its_rank)
{
    team->members[rank] = parent->members[its_rank];
    if (!team->directory && (team->directory = parent->directory))
        team->directory->users++;
}

ucc_status_t ucc_team_create_from_parent(uint64_t my_ep, uint32_t included, ucc_team_h parent,
                                         ucc_team_h *result)
{
    if (!parent || parent->status != UCC_OK || !parent->size)
        return tutti_team_refuse(parent, "ucc_team_create_from_parent");
    if (!result)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_team_create_from_parent: new_team is NULL");

    tutti_context_lock(parent->context);
    const uint64_t key  = tutti_hash(parent->id, ++parent->splits);
    ucc_team_h     team = tutti_team_new(parent->context, parent->size);
    if (team) {
        tutti_setup_t *setup = team->setup;
        for (uint32_t rank = 0; rank < parent->size; rank++)
            members_inherit(team, rank, parent, rank);
        team->rank      = parent->rank;
        team->service   = parent->service;
        team->ordering  = parent->ordering;
        team->sync_type = parent->sync_type;
        setup->step     = TUTTI_SETUP_SPLIT;
        setup->key      = key;
        setup->ep       = my_ep;
        setup->mine     = (tutti_setup_record_t){.value = my_ep, .included = included != 0};
        tutti_team_wake(team);
        *result = team;
    } else {
        tutti_setup_note_failure(parent->context, key);
    }
    tutti_context_unlock(parent->context);
    return team ? UCC_OK : members_no_memory(parent->size);
}

static int members_compare(const void *a, const void *b)
{
    const tutti_setup_record_t *left = a, *right = b;
    if (left->included != right->included)
        return left->included ? -1 : 1;
    if (left->value != right->value)
        return left->value < right->value ? -1 : 1;
    return (int)left->number - (int)right->number;
}

/* The ranks that take part are ordered by their endpoints, and then as in the parent. */
void tutti_members_split(ucc_team_h team)
{
    tutti_setup_record_t *records = team->setup->records;
    const uint32_t        parents = team->size, old_rank = team->rank;

    for (uint32_t rank = 0; rank < parents; rank++)
        records[rank].number = rank;
    qsort(records, parents, sizeof(*records), members_compare);
    team->size = team->rank = 0;
    for (; team->setup->mine.included && team->size < parents && records[team->size].included;
         team->size++) {
        tutti_setup_record_t *record = &records[team->size];
        if (record->number == old_rank)
            team->rank = team->size;
        if (record->value != team->size)
            team->ep_range = UCC_COLLECTIVE_EP_RANGE_NONCONTIG;
        record->value  = tutti_team_id_of(team, record->number);
        record->number = team->members[record->number].entry;
    }
    for (uint32_t rank = 0; rank < team->size; rank++)
        team->members[rank] =
            (tutti_member_t){.proc  = tutti_proc_find(team->context, records[rank].value),
                             .entry = records[rank].number};
}

ucc_status_t tutti_team_create_sub(ucc_team_h parent, const uint32_t *ranks, uint32_t size,
                                   uint64_t purpose, ucc_team_h *result)
{
    ucc_team_h team = tutti_team_new(parent->context, size);
    if (!team)
        return members_no_memory(size);
    for (uint32_t rank = 0; rank < size; rank++) {
        members_inherit(team, rank, parent, ranks[rank]);
        team->eps[rank] = ranks[rank];
        if (ranks[rank] == parent->rank)
            team->rank = rank;
    }
    team->inner      = true;
    team->recovered  = parent->recovered;
    team->parent     = parent;
    team->setup->key = tutti_hash(~parent->id, purpose);
    team->setup->ep  = parent->rank; /* So `eps` maps its ranks to the parent's. */
    tutti_team_wake(team);
    *result = team;
    return UCC_OK;
}

ucc_team_h tutti_team_create_anew(ucc_context_h context, tutti_proc_t *const *procs, uint32_t size,
                                  uint64_t key)
{
    ucc_team_h team = tutti_team_new(context, size);
    if (!team)
        return NULL;
    for (uint32_t rank = 0; rank < size; rank++) {
        if ((team->members[rank].proc = procs[rank]) == context->self)
            team->rank = rank;
    }
    team->recovered  = true;
    team->setup->key = key;
    team->setup->ep  = team->rank;
    tutti_team_wake(team);
    return team;
}

static ucc_status_t members_from_subset(ucc_team_h team, ucc_team_h parent, const uint32_t *ranks)
{
    uint64_t *sorted = team->eps; /* They are filled in later. */
    for (uint32_t rank = 0; rank < team->size; rank++)
        sorted[rank] = ranks[rank];
    qsort(sorted, team->size, sizeof(*sorted), tutti_compare_ids);
    for (uint32_t i = 0; i < team->size; i++) {
        if (sorted[i] >= parent->size || (i && sorted[i] == sorted[i - 1]))
            return tutti_fail(UCC_ERR_INVALID_PARAM,
                              "a subset has rank %lu twice, or its team of %u lacks it", sorted[i],
                              parent->size);
    }
    team->rank = TUTTI_NO_RANK;
    for (uint32_t rank = 0; rank < team->size; rank++) {
        members_inherit(team, rank, parent, ranks[rank]);
        if (ranks[rank] == parent->rank)
            team->rank = rank;
    }
    return team->rank != TUTTI_NO_RANK
               ? UCC_OK
               : tutti_fail(UCC_ERR_INVALID_PARAM, "a subset leaves out the rank that makes it");
}

ucc_status_t tutti_team_subset_post(ucc_team_h parent, const uint32_t *ranks, uint32_t size,
                                    uint64_t id, ucc_team_h *result)
{
    if (!parent || !parent->context || parent->destroyed || !parent->routes[0])
        return tutti_team_refuse(parent, __func__);
    if (!ranks || !result || !size || size > parent->size)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: it takes no NULL, and 1 to %u ranks",
                          __func__, parent->size);

    tutti_context_lock(parent->context);
    ucc_team_h         team = tutti_team_new(parent->context, size);
    const ucc_status_t status =
        team ? members_from_subset(team, parent, ranks) : members_no_memory(size);
    uint64_t key = tutti_hash(parent->id, id);
    if (team && status == UCC_OK) {
        team->recovered     = parent->recovered;
        team->setup->recurs = size > 1;
        team->setup->key    = key;
        team->setup->ep     = team->rank;
        tutti_team_wake(team);
        *result = team;
    } else if (team) {
        tutti_team_retire(team);
    } else { /* The others must not wait for us. */
        for (uint32_t rank = 0; rank < size && ranks[rank] < parent->size; rank++)
            key = tutti_hash(key, tutti_team_id_of(parent, ranks[rank]));
        tutti_setup_note_failure(parent->context, key);
    }
    tutti_context_unlock(parent->context);
    return status;
}
