/* Opens the library, and makes a context. */
#include "nccl/context.h"

#include <stdlib.h>

ucc_status_t context_open(const unique_id_t *id, context_t **opened)
{
    const ucc_lib_params_t params = {.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCC_THREAD_MULTIPLE};
    ucc_lib_config_h       config;
    ucc_lib_h              lib;
    ucc_status_t           status = ucc_lib_config_read(NULL, NULL, &config);
    if (status != UCC_OK)
        return status;
    status = ucc_init(&params, config, &lib);
    ucc_lib_config_release(config);
    if (status != UCC_OK)
        return status;
    if (!(*opened = malloc(sizeof(**opened)))) {
        ucc_finalize(lib);
        return error_no_memory("a communicator");
    }
    **opened = (context_t){.users = 1, .id = *id, .lib = lib};
    return UCC_OK;
}

ucc_status_t context_start(context_t *context)
{
    const ucc_context_params_t params = {0};
    ucc_context_config_h       config;
    ucc_status_t               status = ucc_context_config_read(context->lib, NULL, &config);
    if (status != UCC_OK)
        return status;
    status = ucc_context_create(context->lib, &params, config, &context->handle);
    ucc_context_config_release(config);
    if (status == UCC_OK && (status = tutti_context_start_thread(context->handle)) == UCC_OK)
        return tutti_context_close_at_exit(context->handle);
    return status;
}

void context_drop(context_t *context)
{
    if (atomic_fetch_sub(&context->users, 1) > 1)
        return;
    if (context->handle)
        ucc_context_destroy(context->handle);
    ucc_finalize(context->lib);
    free(context);
}
