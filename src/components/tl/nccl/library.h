/* NVIDIA's NCCL, loaded at run time: the part of its ABI that we use, as it has been since 2.14. */
#ifndef TUTTI_TL_NCCL_LIBRARY_H
#define TUTTI_TL_NCCL_LIBRARY_H

#include <ucc/api/tutti_tl.h>

typedef struct library_comm *library_comm_t;

typedef struct library_id {
    char bytes[128];
} library_id_t;

typedef struct library_config {
    size_t   size;
    unsigned magic, version;
    int      blocking;
} library_config_t;

#define LIBRARY_NONBLOCKING                             \
    {                                                   \
        sizeof(library_config_t), 0xcafebeefU, 21400, 0 \
    }

/* Each call returns one of these, or an error. Types and operations are numbers too. */
enum { LIBRARY_SUCCESS = 0, LIBRARY_IN_PROGRESS = 7 };

typedef struct library {
    int (*ncclGetVersion)(int *version);
    const char *(*ncclGetErrorString)(int result);
    int (*ncclGetUniqueId)(library_id_t *id);
    int (*ncclCommInitRankConfig)(library_comm_t *comm, int size, library_id_t id, int rank,
                                  library_config_t *config);
    int (*ncclCommGetAsyncError)(library_comm_t comm, int *result);
    int (*ncclCommFinalize)(library_comm_t comm);
    int (*ncclCommDestroy)(library_comm_t comm);
    int (*ncclCommAbort)(library_comm_t comm);
    int (*ncclGroupStart)(void);
    int (*ncclGroupEnd)(void);
    int (*ncclAllReduce)(const void *src, void *dst, size_t count, int type, int op,
                         library_comm_t comm, void *stream);
    int (*ncclReduce)(const void *src, void *dst, size_t count, int type, int op, int root,
                      library_comm_t comm, void *stream);
    int (*ncclReduceScatter)(const void *src, void *dst, size_t count, int type, int op,
                             library_comm_t comm, void *stream);
    int (*ncclBroadcast)(const void *src, void *dst, size_t count, int type, int root,
                         library_comm_t comm, void *stream);
    int (*ncclAllGather)(const void *src, void *dst, size_t count, int type, library_comm_t comm,
                         void *stream);
    int (*ncclSend)(const void *src, size_t count, int type, int peer, library_comm_t comm,
                    void *stream);
    int (*ncclRecv)(void *dst, size_t count, int type, int peer, library_comm_t comm, void *stream);
} library_t;

/* It stays loaded, since it has threads of its own. A failure says why the TL is unusable. */
ucc_status_t library_load(const char *path, library_t *library);

/* Whether NCCL has this collective, type and operation. It reads only what all ranks share. */
bool library_takes(const tutti_call_t *call);
int  library_enqueue(const library_t *library, const tutti_call_t *call, library_comm_t comm,
                     void *stream);

#endif
