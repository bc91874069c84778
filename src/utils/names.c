/* The names of collectives and of statuses. */
#include "utils/names.h"

const char *const tutti_coll_names[TUTTI_COLL_TYPE_COUNT + 1] = {
    "allgather",      "allgatherv",      "allreduce", "alltoall", "alltoallv", "barrier",
    "bcast",          "fanin",           "fanout",    "gather",   "gatherv",   "reduce",
    "reduce_scatter", "reduce_scatterv", "scatter",   "scatterv", NULL};

const char *tutti_coll_name(ucc_coll_type_t type)
{
    for (unsigned i = 0; i < TUTTI_COLL_TYPE_COUNT; i++)
        if (type == UCC_BIT(i))
            return tutti_coll_names[i];
    return type == TUTTI_CALL_SEND ? "send" : type == TUTTI_CALL_RECV ? "receive" : "unknown";
}

const char *ucc_status_string(ucc_status_t status)
{
    switch (status) {
    case UCC_OPERATION_INITIALIZED:
        return "Initialized, not posted";
    case UCC_INPROGRESS:
        return "In progress";
    case UCC_OK:
        return "Success";
    case UCC_ERR_NOT_SUPPORTED:
        return "Not supported";
    case UCC_ERR_NOT_IMPLEMENTED:
        return "Not implemented";
    case UCC_ERR_INVALID_PARAM:
        return "Invalid parameter";
    case UCC_ERR_NO_MEMORY:
        return "Out of memory";
    case UCC_ERR_NO_RESOURCE:
        return "Resource not available";
    case UCC_ERR_NO_MESSAGE:
        return "Failed; the log has the cause";
    case UCC_ERR_NOT_FOUND:
        return "Not found";
    case UCC_ERR_TIMED_OUT:
        return "Timed out";
    case UCC_ERR_IO_ERROR:
        return "Input/output error";
    default:
        return "Unknown status";
    }
}
