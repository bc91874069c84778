/* What the dynamic loader can tell of who brought a library into the process. */
#ifndef TUTTI_UTILS_LOADER_H
#define TUTTI_UTILS_LOADER_H

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>

/* Whether `address` lies in the object that holds `anchor`, or in one that was loaded after it. */
static inline bool tutti_loaded_since(const void *anchor, const void *address)
{
    struct link_map *object, *owner;
    Dl_info          info;
    if (!dladdr1(anchor, &info, (void **)&object, RTLD_DL_LINKMAP) ||
        !dladdr1(address, &info, (void **)&owner, RTLD_DL_LINKMAP))
        return false;
    while (object && object != owner)
        object = object->l_next;
    return object;
}

#endif
