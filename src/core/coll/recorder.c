/* Reads the flight recorder, and puts its calls into words. */
#include "core/coll/recorder.h"

#include "core/coll/args.h"
#include "core/mem/datatype.h"
#include "core/objects/team.h"
#include "utils/log.h"

#include <ucc/api/tutti_ext.h>

#include <inttypes.h>

/* As many as fit a log line. */
#define RECORDER_SHOWN 5

void tutti_recorder_write(tutti_recorder_t *recorder, const tutti_record_t *record)
{
    tutti_record_t *place = &recorder->records[record->seq % TUTTI_RECORDS];
    if (place->seq < record->seq && place->status == UCC_INPROGRESS)
        return;
    if (place->seq != record->seq)
        tutti_recorder_start(recorder, record->seq, record->signature, record->history);
    TUTTI_RELEASE(place->culprit, record->culprit);
    TUTTI_RELEASE(place->status, record->status);
}

tutti_record_t tutti_recorder_read(const tutti_recorder_t *recorder, uint64_t seq)
{
    const tutti_record_t *record = &recorder->records[seq % TUTTI_RECORDS];
    tutti_record_t        copy;
    copy.seq             = TUTTI_ACQUIRE(record->seq);
    copy.signature.bytes = TUTTI_ACQUIRE(record->signature.bytes);
    copy.signature.what  = TUTTI_ACQUIRE(record->signature.what);
    copy.history         = TUTTI_ACQUIRE(record->history);
    copy.status          = TUTTI_ACQUIRE(record->status);
    copy.culprit         = TUTTI_ACQUIRE(record->culprit);
    if (TUTTI_ACQUIRE(record->seq) != copy.seq)
        copy.seq = 0;
    return copy;
}

const char *tutti_signature_text(ucc_team_h team, tutti_signature_t signature,
                                 char text[TUTTI_CALL_TEXT])
{
    const ucc_coll_type_t type     = (ucc_coll_type_t)UCC_BIT(signature.coll);
    char                  size[32] = "", reduction[48] = "", root[24] = "";
    if (!signature.valid)
        return "a call with bad arguments";
    if (type == TUTTI_CALL_RECV && signature.root == TUTTI_ANY_RANK)
        snprintf(root, sizeof(root), " from any rank");
    else if (type & (TUTTI_CALL_SEND | TUTTI_CALL_RECV))
        snprintf(root, sizeof(root), " %s rank %u", type == TUTTI_CALL_SEND ? "to" : "from",
                 tutti_job_rank(team, signature.root));
    if (!(type & (TUTTI_COLLS_EMPTY | TUTTI_COLLS_PRIVATE_COUNTS)))
        snprintf(size, sizeof(size), " of %" PRIu64 " bytes", signature.bytes);
    if (type & TUTTI_COLLS_REDUCING)
        snprintf(reduction, sizeof(reduction), ", %s %s", tutti_datatype_name(signature.datatype),
                 tutti_op_name((ucc_reduction_op_t)signature.op));
    if (type & TUTTI_COLLS_ROOTED)
        snprintf(root, sizeof(root), ", root %u", tutti_job_rank(team, signature.root));
    snprintf(text, TUTTI_CALL_TEXT, "%.15s%.28s%.40s%.18s", tutti_coll_name(type), size, reduction,
             root);
    return text;
}

void tutti_recorder_log(ucc_team_h team, uint64_t seq)
{
    char line[RECORDER_SHOWN * 2 * TUTTI_CALL_TEXT] = "", text[TUTTI_CALL_TEXT];
    int  length                                     = 0;
    for (uint64_t k = seq; k > 0 && seq - k < RECORDER_SHOWN; k--) {
        const tutti_record_t record = tutti_recorder_read(team->recorder, k);
        if (record.seq == k)
            length +=
                snprintf(line + length, sizeof(line) - (size_t)length, " #%" PRIu64 " %s (%s);", k,
                         tutti_signature_text(team, record.signature, text),
                         record.status > 0 ? "running"
                         : record.status   ? "failed"
                                           : "done");
    }
    if (length && tutti_error_printed())
        tutti_team_warn(team, "rank %u's last calls on that team:%.*s",
                        tutti_job_rank(team, team->rank), length - 1, line);
}
