/* The host's kernels: one set for each instruction set. All sets give the same bits. */
#ifndef TUTTI_MC_CPU_KERNELS_H
#define TUTTI_MC_CPU_KERNELS_H

#include "utils/reductions.h"

#include <ucc/api/tutti_mc.h>

BEGIN_C_DECLS

typedef struct cpu_kernels {
    bool (*usable)(void);
    /* The ranges are the same, or do not overlap. */
    ucc_status_t (*copy)(void *dst, const void *src, size_t bytes, unsigned flags);
    tutti_reduce_fn rows[TUTTI_ROWS]; /* NULL where the portable kernel serves. */
    tutti_scale_fn  scales[TUTTI_SCALE_ROWS];
} cpu_kernels_t;

extern const cpu_kernels_t cpu_portable, cpu_avx2, cpu_avx512, cpu_neon;

/* From the fastest to the slowest. */
typedef enum { CPU_AUTO, CPU_AVX512, CPU_AVX2, CPU_NEON, CPU_PORTABLE, CPU_ISAS } cpu_isa_t;

extern const char *const          cpu_isa_names[CPU_ISAS + 1]; /* Ends with NULL. */
extern const cpu_kernels_t *const cpu_isas[CPU_ISAS];          /* NULL where it is not built. */

bool      cpu_isa_usable(cpu_isa_t isa);
cpu_isa_t cpu_isa_best(void);

/* These are NULL where the datatype lacks the operation. */
tutti_reduce_fn cpu_kernel_find(cpu_isa_t isa, ucc_datatype_t datatype, ucc_reduction_op_t op);
tutti_scale_fn  cpu_scale_find(cpu_isa_t isa, ucc_datatype_t datatype);

END_C_DECLS

#endif
