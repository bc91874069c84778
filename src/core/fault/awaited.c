/* Finds the ranks that a request waits for, and keeps what they have answered. */
#include "core/fault/awaited.h"

#include "core/coll/hierarchy.h"
#include "core/coll/run.h"
#include "core/coll/transfer.h"
#include "core/fault/control.h"

/* Peers beyond these have their turn once these have answered. */
#define AWAITED_MAX_VISITS 1024

static tutti_awaited_rank_t *awaited_find(tutti_awaited_t *awaited, uint32_t rank)
{
    for (unsigned i = 0; i < awaited->count; i++) {
        if (awaited->list[i].rank == rank)
            return &awaited->list[i];
    }
    return NULL;
}

void tutti_awaited_ask(tutti_request_t *request, const uint32_t *ranks, unsigned count, double now)
{
    tutti_awaited_t asked = {0};
    for (unsigned i = 0; i < count; i++) {
        const tutti_awaited_rank_t *known = awaited_find(&request->awaited, ranks[i]);
        if (ranks[i] == request->team->rank)
            continue;
        tutti_awaited_rank_t *suspect = &asked.list[asked.count++];
        *suspect                      = known ? *known : (tutti_awaited_rank_t){.rank = ranks[i]};
        if (suspect->missing_since == 0)
            suspect->missing_since = now;
    }
    request->awaited = asked;
}

void tutti_awaited_hear(tutti_request_t *request, uint32_t rank, const tutti_report_t *report)
{
    tutti_awaited_rank_t *suspect = awaited_find(&request->awaited, rank);
    if (!suspect)
        return;
    suspect->behind = report->straggler;
    if (report->record.seq >= request->call.seq || report->straggler.seconds > 0)
        suspect->missing_since = 0;
}

tutti_straggler_t tutti_awaited_worst(const tutti_request_t *request)
{
    const double      now   = tutti_now();
    tutti_straggler_t worst = {0};
    for (unsigned i = 0; i < request->awaited.count && request->since != 0; i++) {
        const tutti_awaited_rank_t *suspect = &request->awaited.list[i];
        if (suspect->missing_since != 0 && now - suspect->missing_since > worst.seconds)
            worst = (tutti_straggler_t){suspect->rank, (float)(now - suspect->missing_since)};
        if (suspect->behind.seconds > worst.seconds && suspect->behind.rank < request->team->size)
            worst = suspect->behind;
    }
    return worst;
}

static unsigned awaited_in_messages(const tutti_request_t *request,
                                    uint32_t               ranks[TUTTI_MAX_AWAITED])
{
    if (request->state == TUTTI_REQUEST_TRANSFER)
        return (*ranks = request->transfer->message.core.fetched
                             ? request->transfer->message.header.key.source
                             : request->transfer->rank) != TUTTI_ANY_RANK;
    const unsigned count =
        request->run ? tutti_executor_awaited(request->run->executor, ranks, TUTTI_MAX_AWAITED) : 0;
    for (unsigned i = 0; i < count; i++)
        ranks[i] = tutti_request_member(request, ranks[i]);
    return count;
}

static unsigned awaited_on_team(const tutti_request_t *request, uint32_t ranks[TUTTI_MAX_AWAITED])
{
    ucc_team_h team  = request->team;
    unsigned   count = 0;

    if (team->pulses && !request->tagged) { /* Those that have not come are the real cause. */
        /* The recorders of the first subteam have the whole calls. */
        const tutti_request_t *whole = request->whole ? request->whole : request;
        ucc_team_h             local = tutti_team_local(whole->team);
        for (uint32_t rank = 0; local && rank < local->size && count < TUTTI_MAX_AWAITED; rank++) {
            const tutti_report_t report = tutti_report_read(local, rank, whole->call.seq);
            if (rank != local->rank && report.record.seq < whole->call.seq &&
                report.done < whole->call.seq)
                ranks[count++] = rank;
        }
    }
    if (!count && request->state == TUTTI_REQUEST_DIRECT) {
        const tutti_team_tl_t *tl = request->route->direct[request->stage];
        return tl->tl->coll_awaited ? tl->tl->coll_awaited(tl->state, ranks, TUTTI_MAX_AWAITED) : 0;
    }
    return count ? count : awaited_in_messages(request, ranks);
}

/* What `list` gives for the request, or else for one of its parts. */
static unsigned awaited_list(const tutti_request_t *request, uint32_t ranks[TUTTI_MAX_AWAITED],
                             unsigned (*list)(const tutti_request_t *, uint32_t[TUTTI_MAX_AWAITED]))
{
    unsigned count = list(request, ranks);
    for (unsigned which = TUTTI_SUBTEAMS; which-- > 0 && !count;) {
        const tutti_request_t *part = tutti_hierarchy_part(request, which);
        count                       = part ? list(part, ranks) : 0;
        for (unsigned i = 0; i < count; i++)
            tutti_request_whole(part, &ranks[i]);
    }
    return count;
}

unsigned tutti_awaited_ranks(const tutti_request_t *request, uint32_t ranks[TUTTI_MAX_AWAITED])
{
    return awaited_list(request, ranks, awaited_on_team);
}

unsigned tutti_awaited_entangled(const tutti_request_t *request, uint32_t ranks[TUTTI_MAX_AWAITED])
{
    return awaited_list(request, ranks, awaited_in_messages);
}

static void awaited_visit_messages(const tutti_request_t *request, tutti_awaited_fn visit,
                                   double since)
{
    uint32_t ranks[AWAITED_MAX_VISITS];
    if (!request || !request->run)
        return;
    for (unsigned i = tutti_executor_awaited(request->run->executor, ranks, AWAITED_MAX_VISITS);
         i-- > 0;)
        visit(tutti_team_proc(request->team, tutti_request_member(request, ranks[i])), since);
}

void tutti_awaited_visit(const tutti_request_t *request, tutti_awaited_fn visit)
{
    for (unsigned i = 0; i < request->awaited.count && !request->failure; i++)
        visit(tutti_team_proc(request->team, request->awaited.list[i].rank), request->since);
    awaited_visit_messages(request, visit, request->since);
    uint32_t ranks[TUTTI_MAX_AWAITED];
    if (request->state == TUTTI_REQUEST_TRANSFER && awaited_in_messages(request, ranks))
        visit(tutti_team_proc(request->team, *ranks), request->since);
    for (unsigned which = 0; which < TUTTI_SUBTEAMS; which++)
        awaited_visit_messages(tutti_hierarchy_part(request, which), visit, request->since);
}

const char *tutti_awaited_text(const tutti_request_t *request, char text[TUTTI_RANKS_TEXT])
{
    uint32_t                ranks[TUTTI_MAX_AWAITED];
    const tutti_straggler_t straggler = tutti_awaited_worst(request);
    unsigned                count     = 1;
    ranks[0]                          = straggler.rank;
    if (straggler.seconds <= (tutti_now() - request->since) / 2)
        count = tutti_awaited_ranks(request, ranks);
    if (!count)
        return "its peers";
    if (count == 1) {
        sprintf(text, "%s", tutti_rank_text(request->team, *ranks, TUTTI_RANK_PROCESS).text);
        return text;
    }
    int length = sprintf(text, "ranks");
    for (unsigned i = 0; i < count; i++)
        length +=
            sprintf(text + length, "%s %u", i ? "," : "", tutti_job_rank(request->team, ranks[i]));
    return text;
}
