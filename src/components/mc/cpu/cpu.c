/* The memory component for host memory. It picks the kernels that suit the processor. */
#include "components/mc/cpu/kernels.h"

#include <stdlib.h>

#define CPU_ALIGNMENT 64

typedef struct cpu_settings {
    cpu_isa_t isa;
} cpu_settings_t;

static const tutti_setting_t cpu_settings[] = {
    {"ISA", "auto", "The instruction set of reductions and copies. All give the same results.",
     TUTTI_SETTING_CHOICE, offsetof(cpu_settings_t, isa), cpu_isa_names},
    {0},
};

/* Set when the component opens, before any other entry is called. */
static cpu_isa_t cpu_isa = CPU_PORTABLE;

static ucc_status_t cpu_open(const void *settings)
{
    const cpu_isa_t wanted = ((const cpu_settings_t *)settings)->isa;
    cpu_isa                = cpu_isa_usable(wanted) ? wanted : cpu_isa_best();
    if (wanted != CPU_AUTO && wanted != cpu_isa)
        tutti_log(TUTTI_LOG_WARN, "UCC_MC_CPU_ISA is %s, which this processor lacks; using %s",
                  cpu_isa_names[wanted], cpu_isa_names[cpu_isa]);
    return UCC_OK;
}

static void cpu_describe(tutti_fact_fn emit, void *arg)
{
    emit(arg, "instruction set", cpu_isa_names[cpu_isa]);
}

static ucc_status_t cpu_alloc(ucc_memory_type_t type, size_t bytes, void **address)
{
    (void)type;
    if (posix_memalign(address, CPU_ALIGNMENT, bytes) != 0)
        return tutti_fail(UCC_ERR_NO_MEMORY, "cannot allocate %zu bytes of host memory", bytes);
    return UCC_OK;
}

static void cpu_free(ucc_memory_type_t type, void *address)
{
    (void)type;
    free(address);
}

static ucc_status_t cpu_copy(void *dst, const void *src, size_t bytes, unsigned flags)
{
    return cpu_isas[cpu_isa]->copy(dst, src, bytes, flags);
}

static tutti_reduce_fn cpu_reduce_find(ucc_datatype_t datatype, ucc_reduction_op_t op)
{
    return cpu_kernel_find(cpu_isa, datatype, op);
}

static tutti_scale_fn cpu_scale(ucc_datatype_t datatype)
{
    return cpu_scale_find(cpu_isa, datatype);
}

/* No `query`: memory that no other component claims is the host's. */
TUTTI_EXPORT const tutti_mc_t tutti_plugin = {
    .head        = {.size           = sizeof(tutti_mc_t),
                    .version        = TUTTI_PLUGIN_VERSION,
                    .name           = "cpu",
                    .settings       = cpu_settings,
                    .settings_bytes = sizeof(cpu_settings_t)},
    .mem_types   = 1U << UCC_MEMORY_TYPE_HOST,
    .open        = cpu_open,
    .describe    = cpu_describe,
    .alloc       = cpu_alloc,
    .free        = cpu_free,
    .copy        = cpu_copy,
    .reduce_find = cpu_reduce_find,
    .scale_find  = cpu_scale,
};
