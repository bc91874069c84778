/* The flight recorder: each rank's last ordered calls on a team. On one machine it lies in shared
 * memory, so a waiting rank can see what its peers are doing without their help. */
#ifndef TUTTI_CORE_RECORDER_H
#define TUTTI_CORE_RECORDER_H

#include "utils/macros.h"
#include "utils/names.h"

#include <ucc/api/tutti_tl.h>

#define TUTTI_RECORDS   16
#define TUTTI_CALL_TEXT 112

/* The arguments that all ranks must share. */
typedef struct tutti_signature {
    uint64_t bytes;
    union {
        struct {
            uint32_t root;
            uint8_t  coll;         /* The bit's number. */
            uint8_t  datatype, op; /* 0 unless it reduces. */
            uint8_t  valid;        /* 0 where the arguments were refused before all were known. */
        };
        uint64_t what;
    };
} tutti_signature_t;

typedef struct tutti_record {
    uint64_t          seq;
    tutti_signature_t signature;
    uint32_t          history; /* A hash of the calls that had failed when it was posted. */
    int32_t           status;
    uint32_t          culprit; /* Of a failure that began on another rank: that rank, plus 1. */
} tutti_record_t;

typedef struct tutti_recorder {
    tutti_record_t records[TUTTI_RECORDS];
} tutti_recorder_t;

/* Partner of tutti_recorder_read: `seq` is 0 while the other words change. */
static inline void tutti_recorder_start(tutti_recorder_t *recorder, uint64_t seq,
                                        tutti_signature_t signature, uint32_t history)
{
    tutti_record_t *record = &recorder->records[seq % TUTTI_RECORDS];
    TUTTI_RELEASE(record->seq, 0);
    TUTTI_RELEASE(record->signature.bytes, signature.bytes);
    TUTTI_RELEASE(record->signature.what, signature.what);
    TUTTI_RELEASE(record->history, history);
    TUTTI_RELEASE(record->status, UCC_INPROGRESS);
    TUTTI_RELEASE(record->culprit, 0);
    TUTTI_RELEASE(record->seq, seq);
}

static inline void tutti_recorder_end(tutti_recorder_t *recorder, uint64_t seq, ucc_status_t status)
{
    TUTTI_RELEASE(recorder->records[seq % TUTTI_RECORDS].status, status);
}

/* Tells our peers that every call up to `seq` has ended. */
static inline void tutti_pulse_beat(tutti_pulse_t *pulse, uint64_t seq)
{
    TUTTI_RELEASE(pulse->done, seq);
    TUTTI_RELEASE(pulse->ended, seq);
}

/* Its member has left or died, so nobody must wait for it to let go of shared memory. */
static inline void tutti_pulse_stop(tutti_pulse_t *pulse)
{
    TUTTI_RELEASE(pulse->ended, UINT64_MAX);
}

/* For calls that overlap: starts or updates the call's record, unless an earlier call that is still
 * open has its place. */
void tutti_recorder_write(tutti_recorder_t *recorder, const tutti_record_t *record);

/* The record in the place of call `seq`. It may be of an earlier or a later call, or of call 0. */
tutti_record_t tutti_recorder_read(const tutti_recorder_t *recorder, uint64_t seq);

/* Logs the calls up to `seq`, newest first, in one line, if the error just met was printed. */
void tutti_recorder_log(ucc_team_h team, uint64_t seq);

/* Writes, say, "allreduce of 32 bytes, float32 sum", and returns `text`. */
const char *tutti_signature_text(ucc_team_h team, tutti_signature_t signature,
                                 char text[TUTTI_CALL_TEXT]);

#endif
