/* An allocator that takes PyTorch's large CPU tensors from memory that peers can map. */
#ifndef TUTTI_TORCH_MAPPABLE_H
#define TUTTI_TORCH_MAPPABLE_H

#include <ucc/api/tutti_ext.h>

#include <c10/core/CPUAllocator.h>

#include <deque>
#include <mutex>
#include <pthread.h>
#include <unordered_map>

namespace tutti
{

class MappableAllocator final : public c10::Allocator
{
public:
    /* Tensors may outlive all static objects, so it is never destroyed. */
    static MappableAllocator &instance()
    {
        static auto *const only = new MappableAllocator;
        return *only;
    }

    void enable(bool on) { c10::SetCPUAllocator(on ? this : usual); }

    c10::DataPtr allocate(size_t bytes) override
    {
        if (!bytes)
            return usual->allocate(bytes);
        void *block = bytes < LEAST_BYTES ? usual->raw_allocate(bytes) : take(bytes);
        return {block, block, release, c10::DeviceType::CPU};
    }

    /* oneDNN frees through this alone, so one deleter serves both kinds of block. */
    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *to, const void *from, size_t bytes) const override
    {
        default_copy_data(to, from, bytes);
    }

private:
    /* Calls on less are copied anyway. */
    static constexpr size_t LEAST_BYTES = 16 << 10;
    /* Training repeats its sizes, and new pages are slow, so the last freed blocks are kept. */
    static constexpr size_t SPARE_BYTES = 256 << 20, SPARE_BLOCKS = 256;

    MappableAllocator()
    {
        const auto unlock = [] { instance().lock.unlock(); };
        pthread_atfork([] { instance().lock.lock(); }, unlock, unlock);
    }

    void *take(size_t bytes)
    {
        void *block = nullptr;
        {
            const std::lock_guard guard(lock);
            const auto            found = std::find_if(spare.rbegin(), spare.rend(),
                                                       [&](void *other) { return sizes[other] == bytes; });
            if (found != spare.rend()) {
                block = *found;
                spare.erase(std::next(found).base());
                spare_bytes -= bytes;
                return block;
            }
        }
        TORCH_CHECK_WITH(OutOfMemoryError, tutti_mem_alloc(bytes, &block) == UCC_OK,
                         tutti_last_error());
        const std::lock_guard guard(lock);
        sizes[block] = bytes;
        return block;
    }

    /* Keeps a block of ours, or else returns false. */
    bool keep(void *block, std::vector<void *> &excess)
    {
        const std::lock_guard guard(lock);
        const auto            found = sizes.find(block);
        if (found == sizes.end())
            return false;
        spare.push_back(block);
        for (spare_bytes += found->second; spare_bytes > SPARE_BYTES || spare.size() > SPARE_BLOCKS;
             spare.pop_front()) {
            spare_bytes -= sizes.extract(spare.front()).mapped();
            excess.push_back(spare.front());
        }
        return true;
    }

    static void release(void *block)
    {
        std::vector<void *> excess;
        if (!instance().keep(block, excess))
            instance().usual->raw_deallocate(block);
        for (void *old : excess)
            tutti_mem_free(old);
    }

    c10::Allocator *const              usual = c10::GetCPUAllocator();
    std::mutex                         lock;
    std::unordered_map<void *, size_t> sizes; /* Of all our blocks. */
    std::deque<void *>                 spare;
    size_t                             spare_bytes = 0;
};

} // namespace tutti

#endif
