/* The process's one context, which lasts as long as any team, and the library's errors. */
#ifndef TUTTI_TORCH_CONTEXT_H
#define TUTTI_TORCH_CONTEXT_H

#include <c10/util/Exception.h>
#include <ucc/api/tutti_ext.h>

#include <pthread.h>

#include <cstring>
#include <mutex>

namespace tutti
{

[[noreturn]] inline void fail(const std::string &cause)
{
    C10_THROW_ERROR(DistBackendError, "Tutti: " + cause);
}

inline void check(ucc_status_t status)
{
    if (status < 0)
        fail(tutti_last_error());
}

/* Tells a forked child from the process that made an object. */
inline unsigned forks = 0;

inline ucc_lib_h open_library()
{
    const ucc_lib_params_t params = {.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCC_THREAD_MULTIPLE};
    ucc_lib_config_h       config;
    ucc_lib_h              library;
    check(ucc_lib_config_read("TORCH", nullptr, &config));
    const std::shared_ptr<void> owner(config, ucc_lib_config_release);
    check(ucc_init(&params, config, &library));
    pthread_atfork(nullptr, nullptr, [] { forks++; });
    return library;
}

inline std::shared_ptr<ucc_context> share_context()
{
    static std::mutex                 mutex;
    static std::weak_ptr<ucc_context> shared;
    static unsigned                   forks_then;
    static ucc_lib_h                  library = open_library();
    const std::lock_guard             lock(mutex);
    if (auto context = shared.lock(); context && forks_then == forks)
        return context;

    const ucc_context_params_t params = {};
    ucc_context_config_h       config;
    ucc_context_h              made;
    check(ucc_context_config_read(library, nullptr, &config));
    const std::shared_ptr<void> owner(config, ucc_context_config_release);
    const char                 *gloo = getenv("GLOO_SOCKET_IFNAME"); /* It has whole names. */
    if (gloo && gloo[strspn(gloo, " \t\r\n")] && !getenv("UCC_TL_UCP_SOCKET_IFNAME") &&
        !getenv("TORCH_UCC_TL_UCP_SOCKET_IFNAME"))
        ucc_context_config_modify(config, "tl/ucp", "SOCKET_IFNAME", c10::str('=', gloo).c_str());
    check(ucc_context_create(library, &params, config, &made));
    std::shared_ptr<ucc_context> context(made, ucc_context_destroy);
    check(tutti_context_start_thread(made));
    check(tutti_context_close_at_exit(made));
    shared     = context;
    forks_then = forks;
    return context;
}

} // namespace tutti

#endif
