/* Finds the tests that start a thread in any of their processes, whoever starts it. Their names go
 * to the file TUTTI_TEST_THREADED_LIST, and scripts/test runs them under ThreadSanitizer. */
#include "threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <atomic>
#include <cstring>
#include <fstream>

namespace
{

std::atomic<bool> *thread_seen; /* Shared with the ranks. */

class ThreadedList : public testing::EmptyTestEventListener
{
    void OnTestEnd(const testing::TestInfo &test) override
    {
        const char *path = getenv("TUTTI_TEST_THREADED_LIST");
        if (thread_seen->exchange(false) && path)
            std::ofstream(path, std::ios::app)
                << test.test_suite_name() << '.' << test.name() << '\n';
    }
};

__attribute__((constructor)) void watch_threads()
{
    thread_seen = static_cast<std::atomic<bool> *>(mmap(
        nullptr, sizeof(*thread_seen), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    testing::UnitTest::GetInstance()->listeners().Append(new ThreadedList);
}

/* UCX has a thread in every process. */
bool is_of_ucx(void *(*routine)(void *))
{
    Dl_info module;
    return dladdr(reinterpret_cast<void *>(routine), &module) &&
           strstr(module.dli_fname, "/libucs.so");
}

} // namespace

/* The program's definition goes before the C library's, in every module. */
extern "C" __attribute__((visibility("default"))) int pthread_create(pthread_t            *thread,
                                                                     const pthread_attr_t *attr,
                                                                     void *(*routine)(void *),
                                                                     void *arg) noexcept
{
    if (thread_seen && !is_of_ucx(routine))
        *thread_seen = true;
    return reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"))(
        thread, attr, routine, arg);
}

/* TSan knows no shmat, and would take UCX's queue for the mapping that last had its address. So the
 * queue takes the place of one that TSan has seen being made. */
extern "C" __attribute__((visibility("default"))) void *shmat(int id, const void *address,
                                                              int flags) noexcept
{
    static const auto attach  = reinterpret_cast<decltype(&shmat)>(dlsym(RTLD_NEXT, "shmat"));
    static const bool in_tsan = dlsym(RTLD_DEFAULT, "__tsan_init");
    shmid_ds          segment;
    if (!in_tsan || address || shmctl(id, IPC_STAT, &segment) != 0)
        return attach(id, address, flags);
    address = mmap(nullptr, segment.shm_segsz, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return attach(id, address, flags | SHM_REMAP);
}

bool with_progress_thread()
{
    const std::string suite = testing::UnitTest::GetInstance()->current_test_suite()->name();
    return suite.rfind("ProgressThread/", 0) == 0;
}
