/* Buffers that the core puts in the place of the caller's. A type that is not contiguous travels
 * as packed bytes, so no rank ever has to refuse one. */
#ifndef TUTTI_CORE_PACKING_H
#define TUTTI_CORE_PACKING_H

#include <ucc/api/tutti_tl.h>

/* The packed form of one of the caller's buffers. */
typedef struct tutti_image {
    char          *packed;
    size_t         bytes;
    void          *user;
    size_t         count;
    ucc_datatype_t datatype;
} tutti_image_t;

typedef struct tutti_packing {
    unsigned      n_images;
    tutti_image_t images[2];
    tutti_buffer_t
          original; /* Its blocks are copied to the start of the input's before each run. */
    char *scratch;
} tutti_packing_t;

/* Adds `image`, allocates its packed form, and returns that. NULL, with a line, if it cannot. */
char *tutti_packing_add(tutti_packing_t **packing, tutti_image_t image);
void  tutti_packing_free(tutti_packing_t *packing);

/* Has each run begin with a copy of `original` to `input`. With `to_scratch`, it first points
 * `input` at host memory of its own. It logs an error's cause. */
ucc_status_t tutti_packing_add_copy(tutti_packing_t **packing, const tutti_buffer_t *original,
                                    tutti_buffer_t *input, bool to_scratch);

/* Before the call, and after it. */
ucc_status_t tutti_packing_pack(const tutti_packing_t *packing, const tutti_call_t *call);
ucc_status_t tutti_packing_unpack(const tutti_packing_t *packing, const tutti_call_t *call);

#endif
