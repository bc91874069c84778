/* Lets a UCX and a card that know no GPU reach the memory of the CUDA driver's double. It is loaded
 * ahead of the plugins, and GPUDIRECT names what it lets: "ucx", "card" or both. */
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

static bool lets(const char *part)
{
    const char *parts = getenv("GPUDIRECT");
    return parts && strstr(parts, part);
}

static void *in_host(const void *buffer, ucp_request_param_t *param)
{
    if (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) ||
        param->memory_type != UCS_MEMORY_TYPE_CUDA || !lets("ucx"))
        return (void *)buffer;
    param->memory_type = UCS_MEMORY_TYPE_HOST;
    return IN("libcuda.so.1", cuda_double_shadow)(buffer);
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
    buffer                  = in_host(buffer, &own);
    return IN("libucp.so.0", ucp_am_send_nbx)(ep, id, header, header_length, buffer, count, &own);
}

STANDS_IN ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                                size_t count, const ucp_request_param_t *param)
{
    ucp_request_param_t own = *param;
    buffer                  = in_host(buffer, &own);
    return IN("libucp.so.0", ucp_am_recv_data_nbx)(worker, data_desc, buffer, count, &own);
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
