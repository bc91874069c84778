/* The instruction sets that this build has kernels for. */
#include "components/mc/cpu/kernels.h"

const char *const cpu_isa_names[] = {"auto", "avx512", "avx2", "neon", "portable", NULL};

const cpu_kernels_t *const cpu_isas[] = {
#if defined(__x86_64__)
    [CPU_AVX512] = &cpu_avx512,
    [CPU_AVX2]   = &cpu_avx2,
#elif defined(__aarch64__)
    [CPU_NEON] = &cpu_neon,
#endif
    [CPU_PORTABLE] = &cpu_portable,
};

bool cpu_isa_usable(cpu_isa_t isa)
{
    return cpu_isas[isa] && cpu_isas[isa]->usable();
}

cpu_isa_t cpu_isa_best(void)
{
    cpu_isa_t isa = CPU_AUTO;
    while (isa < CPU_PORTABLE && !cpu_isa_usable(isa))
        isa++;
    return isa;
}

tutti_reduce_fn cpu_kernel_find(cpu_isa_t isa, ucc_datatype_t datatype, ucc_reduction_op_t op)
{
    const tutti_row_t row = tutti_row_find(datatype, op);
    if (row == TUTTI_ROWS)
        return NULL;
    return cpu_isas[isa]->rows[row] ? cpu_isas[isa]->rows[row] : cpu_portable.rows[row];
}

tutti_scale_fn cpu_scale_find(cpu_isa_t isa, ucc_datatype_t datatype)
{
    const tutti_scale_row_t row = tutti_scale_row_find(datatype);
    return row == TUTTI_SCALE_ROWS ? NULL : cpu_isas[isa]->scales[row];
}
