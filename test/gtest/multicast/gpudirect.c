/* Lets a UCX and a card that know no GPU reach the memory of the CUDA driver's double. It is loaded
 * ahead of the plugins, and GPUDIRECT names what it lets: "ucx", "card" or both. With "ports", UCX
 * also seems to have eight cards of 400 Gbit/s, though it still sends by TCP. */
#include "gpudirect.h"

#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucp/api/ucp.h>

#define STANDS_IN         __attribute__((visibility("default")))
#define IN(library, name) ((__typeof__(name) *)dlsym(dlopen(library, RTLD_LAZY), #name))

void *cuda_double_shadow(const void *address);

#define CONTROL_BYTES 1024 /* The core's own messages are shorter. */
#define MOST_MESSAGES 65536
#define MOST_OFFERS   4096
#define PORTS         8

static struct {
    const char *buffer;
    size_t      bytes;
} messages[MOST_MESSAGES];
static size_t          n_messages;
static gpudirect_log_t seen;

static bool lets(const char *part)
{
    const char *parts = getenv("GPUDIRECT");
    return parts && strstr(parts, part);
}

STANDS_IN size_t gpudirect_handed(const void *buffer, size_t bytes)
{
    size_t handed = 0;
    for (size_t i = 0; i < n_messages; i++)
        if ((uintptr_t)messages[i].buffer - (uintptr_t)buffer < bytes)
            handed += messages[i].bytes;
    return handed;
}

STANDS_IN gpudirect_log_t gpudirect_take_log(void)
{
    const gpudirect_log_t taken = seen;
    seen                        = (gpudirect_log_t){0};
    n_messages                  = 0;
    return taken;
}

static bool has_context(void)
{
    static __typeof__(cuCtxGetCurrent) *get;
    CUcontext                           context = NULL;
    if (!get)
        get = IN("libcuda.so.1", cuCtxGetCurrent);
    return get(&context) == CUDA_SUCCESS && context;
}

static void *in_host(const void *buffer, size_t bytes, ucp_request_param_t *param)
{
    if (lets("log") && n_messages < MOST_MESSAGES) {
        messages[n_messages].buffer  = buffer;
        messages[n_messages++].bytes = bytes;
    }
    if (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) ||
        param->memory_type != UCS_MEMORY_TYPE_CUDA || !lets("ucx")) {
        seen.host_bytes += bytes > CONTROL_BYTES ? bytes : 0;
        return (void *)buffer;
    }
    seen.gpu_bytes += bytes;
    seen.messages_without_context += !has_context();
    param->memory_type = UCS_MEMORY_TYPE_HOST;
    return IN("libcuda.so.1", cuda_double_shadow)(buffer);
}

STANDS_IN unsigned ucp_worker_progress(ucp_worker_h worker)
{
    static __typeof__(ucp_worker_progress) *real;
    if (!real)
        real = IN("libucp.so.0", ucp_worker_progress);
    seen.polls_in_context += seen.gpu_bytes && has_context();
    return real(worker);
}

STANDS_IN void ucp_context_print_info(ucp_context_h context, FILE *stream)
{
    IN("libucp.so.0", ucp_context_print_info)(context, stream);
    for (unsigned port = 0; lets("ports") && port < PORTS; port++)
        fprintf(stream, "#      resource %u :  md 9  dev 9  flags -- rc_mlx5/mlx5_%u:1\n",
                20 + port, port);
}

/* The real UCX would warn of what is meant for the cards. */
STANDS_IN ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    const bool   for_cards = strncmp(name, "IB_", 3) == 0 || strcmp(name, "GID_INDEX") == 0;
    const size_t used      = strlen(seen.settings);
    if (lets("ports") && (for_cards || strcmp(name, "NET_DEVICES") == 0)) {
        snprintf(seen.settings + used, sizeof(seen.settings) - used, "%s=%s ", name, value);
        if (for_cards)
            return UCS_OK;
        while (strncmp(value, "mlx5_", strlen("mlx5_")) == 0)
            value = strchr(value, ',') + 1;
    }
    return IN("libucp.so.0", ucp_config_modify)(config, name, value);
}

STANDS_IN ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                            ucp_ep_evaluate_perf_attr_t *attr)
{
    const ucs_status_t status = IN("libucp.so.0", ucp_ep_evaluate_perf)(ep, param, attr);
    if (lets("ports"))
        attr->estimated_time = 0.8e-6 + (double)param->message_size / 50e9;
    return status;
}

STANDS_IN ucs_status_t ucp_context_query(ucp_context_h context_p, ucp_context_attr_t *attr)
{
    const ucs_status_t status = IN("libucp.so.0", ucp_context_query)(context_p, attr);
    if (lets("ucx"))
        attr->memory_types |= UCS_BIT(UCS_MEMORY_TYPE_CUDA);
    return status;
}

STANDS_IN ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header,
                                           size_t header_length, const void *buffer, size_t count,
                                           const ucp_request_param_t *param)
{
    ucp_request_param_t own = *param;
    buffer                  = in_host(buffer, count, &own);
    return IN("libucp.so.0", ucp_am_send_nbx)(ep, id, header, header_length, buffer, count, &own);
}

/* Over RC, an offer lies at an odd address. Over TCP it may lie at any, so we hand out our own. */
static _Alignas(2) char tokens[2 * MOST_OFFERS];
static void                  *offers[MOST_OFFERS];
static ucp_am_recv_callback_t handler;

static ucs_status_t arrived(void *arg, const void *header, size_t header_bytes, void *data,
                            size_t bytes, const ucp_am_recv_param_t *param)
{
    static size_t count;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        offers[count % MOST_OFFERS] = data;
        data                        = &tokens[2 * (count++ % MOST_OFFERS) + 1];
    }
    return handler(arg, header, header_bytes, data, bytes, param);
}

static void *offer_of(void *data)
{
    const size_t at = (uintptr_t)data - (uintptr_t)tokens;
    return at < sizeof(tokens) ? offers[at / 2] : data;
}

STANDS_IN ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h                  worker,
                                                      const ucp_am_handler_param_t *param)
{
    ucp_am_handler_param_t own = *param;
    if (lets("ports") && own.id == 0) {
        handler = own.cb;
        own.cb  = arrived;
    }
    return IN("libucp.so.0", ucp_worker_set_am_recv_handler)(worker, &own);
}

STANDS_IN void ucp_am_data_release(ucp_worker_h worker, void *data)
{
    IN("libucp.so.0", ucp_am_data_release)(worker, offer_of(data));
}

STANDS_IN ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                                size_t count, const ucp_request_param_t *param)
{
    ucp_request_param_t own = *param;
    buffer                  = in_host(buffer, count, &own);
    return IN("libucp.so.0", ucp_am_recv_data_nbx)(worker, offer_of(data_desc), buffer, count,
                                                   &own);
}

/* The double's dma-buf is a memfd. The card gets its pages under their device addresses. */
STANDS_IN struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                           uint64_t iova, int fd, int access)
{
    if (!lets("card"))
        return IN("libibverbs.so.1", ibv_reg_dmabuf_mr)(pd, offset, length, iova, fd, access);
    if (fd < 0) {
        errno = EBADF;
        return NULL;
    }
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    return pages == MAP_FAILED ? NULL : ibv_reg_mr_iova2(pd, pages, length, iova, access);
}
