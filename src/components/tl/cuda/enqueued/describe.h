/* Turns calls into the kernels' parameters. Nothing here needs a GPU or a peer. */
#ifndef TUTTI_TL_CUDA_ENQUEUED_DESCRIBE_H
#define TUTTI_TL_CUDA_ENQUEUED_DESCRIBE_H

#include "utils/gpu_calls.h"

BEGIN_C_DECLS

/* The most blocks of a collective, where the busiest GPU has so many ranks and multiprocessors. */
unsigned cuda_collective_channels(unsigned ranks_on_gpu, unsigned multiprocessors);

/* Divides a region among peers and channels. The FIFOs do not depend on `channels`, since two ranks
 * may use them before the whole team has agreed on that. */
void cuda_lay_out(gpu_team_t *team, unsigned channels);

/* Fills all but the timeout, the signature and what depends on mappings. Returns the blocks. */
unsigned cuda_describe_collective(gpu_call_t *described, const gpu_team_t *team, unsigned channels,
                                  bool takes_turns, const tutti_call_t *call);

/* Whether the lean kernel can do a call that has no gate. */
bool cuda_call_is_lean(const gpu_call_t *described);

/* The blocks with which one rank does a large call for all. */
unsigned cuda_worker_blocks(const gpu_call_t *described, unsigned multiprocessors);

/* The blocks that carry a send, where the smaller of its two GPUs has so many multiprocessors. */
unsigned cuda_transfer_channels(const gpu_team_t *team, unsigned multiprocessors, size_t bytes);
/* What each of those blocks carries, in units of GPU_GRAIN. */
uint32_t cuda_part_grains(size_t bytes, unsigned channels);
/* Fills `used`, once all transfers are in. */
void cuda_list_fifos(gpu_transfers_t *all);
/* Whether its receiver had better read it from the sender's buffer. */
bool cuda_transfer_is_large(const gpu_team_t *team, unsigned channels, size_t bytes);

END_C_DECLS

#endif
