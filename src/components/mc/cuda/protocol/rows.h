/* A type for each row of utils/reductions.h, such as SUM_f32. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_ROWS_H
#define TUTTI_MC_CUDA_PROTOCOL_ROWS_H

#include "utils/elements.h"
#include "utils/reductions.h"

#ifdef __CUDACC__
#define ROW_FN static __device__ __forceinline__
#else
#define ROW_FN static
#endif

#define ROW_TYPE(OP, element, combine, finish, datatypes)                                      \
    struct OP##_##element {                                                                    \
        using Value                     = element##_t;                                         \
        static constexpr unsigned BYTES = element##_BYTES;                                     \
        ROW_FN Value              load(const char *at) { return load_##element(at); }          \
        ROW_FN void               store(char *at, Value x) { store_##element(at, x); }         \
        ROW_FN Value              fold(Value a, Value b) { return combine(a, b); }             \
        ROW_FN Value              divide(Value x, uint32_t ranks) { return finish(x, ranks); } \
    };
TUTTI_GPU_REDUCTIONS(ROW_TYPE)

#endif
