/* The process's last calls, for PyTorch's flight recorder. That keeps its own entries where no
 * backend outside PyTorch can reach them, so _recorder.py adds these to its dumps. */
#ifndef TUTTI_TORCH_RECORDER_H
#define TUTTI_TORCH_RECORDER_H

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <mutex>

namespace tutti
{

struct RecordedGroup {
    std::string           name, description;
    std::vector<uint32_t> ranks; /* In the job. */
    int                   rank;
    uint64_t              collectives = 0, messages = 0; /* So far. */
};

struct Record {
    struct Shape {
        c10::DimVector  sizes;
        c10::ScalarType type;
    };
    using Shapes = c10::SmallVector<Shape, 1>;

    static Shapes shapes(c10::ArrayRef<at::Tensor> tensors)
    {
        Shapes all;
        for (const at::Tensor &tensor : tensors)
            all.push_back({c10::DimVector(tensor.sizes()), tensor.scalar_type()});
        return all;
    }

    std::shared_ptr<RecordedGroup> group;
    const char                    *title;
    Shapes                         inputs, outputs;
    double                         timeout;
    bool                           on_gpu;
    std::optional<int>             peer; /* Of a send or a receive. It is -1 for any rank. */

    uint64_t id = 0, collectives = 0, messages = 0;
    int64_t  created_ns = 0, ended_ns = 0;
    bool     failed = false;
};

class Recorder
{
public:
    /* It is never destroyed, since works may end during the exit. */
    static Recorder &instance()
    {
        static auto *const recorder = new Recorder;
        return *recorder;
    }

    bool is_on() const { return size_ > 0; }

    /* Returns its id. */
    uint64_t add(Record record)
    {
        const std::lock_guard lock(mutex_);
        ++(record.peer ? record.group->messages : record.group->collectives);
        record.id                                                     = next_;
        record.collectives                                            = record.group->collectives;
        record.messages                                               = record.group->messages;
        record.created_ns                                             = now();
        (next_ < size_ ? ring_.emplace_back() : ring_[next_ % size_]) = std::move(record);
        return next_++;
    }

    void end(c10::ArrayRef<uint64_t> ids, bool failed)
    {
        const std::lock_guard lock(mutex_);
        for (const uint64_t id : ids) {
            if (Record &record = ring_[id % size_]; record.id == id) {
                record.ended_ns = now();
                record.failed   = failed;
            }
        }
    }

    std::vector<Record> records()
    {
        const std::lock_guard lock(mutex_);
        return ring_;
    }

private:
    static int64_t now()
    {
        return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch())
            .count();
    }

    const uint64_t size_ = std::max(
        c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 2000), 0);
    std::mutex          mutex_; /* Guards the rest, and the groups' counts. */
    std::vector<Record> ring_;
    uint64_t            next_ = 0;
};

} // namespace tutti

#endif
