/* The table's entries for a call. */
#ifndef TUTTI_TL_CUDA_CALL_H
#define TUTTI_TL_CUDA_CALL_H

#include "components/tl/cuda/team.h"

ucc_status_t cuda_coll_ahead(void *state, const tutti_call_t *call, tutti_mark_t *end);
ucc_status_t cuda_coll_post(void *state, const tutti_call_t *call);
ucc_status_t cuda_coll_test(void *state, const tutti_call_t *call, bool *moved);
ucc_status_t cuda_coll_abort(void *state, const tutti_call_t *call);

#endif
