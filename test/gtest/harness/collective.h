/* One rank's part of a collective: guarded buffers, arguments, and the result that is due. */
#ifndef TEST_HARNESS_COLLECTIVE_H
#define TEST_HARNESS_COLLECTIVE_H

#include "job.h"
#include "random.h"
#include "values.h"

/* Where buffers come from. This one is malloc; a subclass gives another kind of memory. */
class Allocator
{
public:
    virtual ~Allocator() = default;

    virtual ucc_memory_type_t mem_type() const { return UCC_MEMORY_TYPE_HOST; }
    virtual void             *allocate(size_t bytes);
    virtual void              release(void *buffer, size_t bytes);
    /* To or from the host. The copy has ended on return. */
    virtual void copy(void *to, const void *from, size_t bytes);
    /* Posts a call whose destination comes from here. A subclass may trigger it on a stream. */
    virtual ucc_status_t post(ucc_coll_req_h request) { return ucc_collective_post(request); }
};

class MappableAllocator : public Allocator
{
public:
    void *allocate(size_t bytes) override;
    void  release(void *buffer, size_t bytes) override;
};

extern Allocator         host_memory;
extern MappableAllocator mappable_memory;

/* What all ranks agree on. */
struct Shape {
    ucc_coll_type_t type;
    /* Elements in one rank's block. The blocks of a v-collective hold from none to twice this, and
     * lie in a shuffled order with gaps. */
    size_t             count    = 0;
    ucc_datatype_t     datatype = UCC_DT_INT32;
    ucc_reduction_op_t op       = UCC_OP_SUM;
    unsigned           root     = 0;
    bool               in_place = false;
    uint64_t           seed     = 0;     /* Of the data and the v-layout. */
    unsigned           shift    = 0;     /* Elements by which the buffers miss their alignment. */
    bool               narrow   = false; /* Counts and displacements have 32 bits. */
    bool               unknown  = false; /* The memory type is left for the library to find. */
    bool               junk     = false; /* Arguments that must be ignored hold rubbish. */

    std::string text() const;
};

const std::vector<ucc_coll_type_t> &all_collectives();
const char                         *collective_name(ucc_coll_type_t type);
bool                                reduces(ucc_coll_type_t type);
bool                                has_root(ucc_coll_type_t type);
bool                                has_data(ucc_coll_type_t type);

/* A shape whose larger buffer has about `bytes`. All else is drawn. */
Shape random_shape(Random &random, ucc_coll_type_t type, unsigned ranks, size_t bytes);
/* As `shape`, with one of collective, count, root, operation and datatype changed. The ranks'
 * inputs stay the same wherever the change allows, so a result that arrives can be judged. */
Shape disagreeing_shape(Random &random, const Shape &shape, unsigned ranks);
/* Zero, or a size at or near one where the library changes its path, up to `most`. */
size_t random_bytes(Random &random, size_t most);

class Collective
{
public:
    Collective(const Shape &shape, const Team &team, Allocator &src_memory = host_memory,
               Allocator &dst_memory = host_memory);
    Collective(const Collective &) = delete;
    ~Collective();

    /* Init, unless that is done, and post. Returns the first status that is not UCC_OK. */
    ucc_status_t start();
    /* Waits, and finalizes unless `args` is persistent. Returns the request's status. */
    ucc_status_t finish(const Rank &rank);
    /* Both. */
    ucc_status_t run(const Rank &rank);
    /* The output is right, and the input, the gaps and the guards are as they were. */
    testing::AssertionResult correct() const;
    /* Only the last three: what must hold after a failure too. */
    testing::AssertionResult in_bounds() const;
    /* Whichever of the two fits the status. */
    testing::AssertionResult sound(ucc_status_t status) const
    {
        return status == UCC_OK ? correct() : in_bounds();
    }
    /* Both buffers as they are now. */
    std::string snapshot() const;
    /* Other data in the same layout, for another post. */
    void refill(uint64_t seed);

    const Shape     shape;
    const Team      team;
    ucc_coll_args_t args{}; /* Free to change before start(). */
    ucc_coll_req_h  request = nullptr;

private:
    /* `count` elements of a rank's data or of the result, from element `first` on. */
    struct Block {
        size_t   at, count;
        unsigned owner;
        size_t   first;
    };
    struct Buffer {
        Allocator            *memory;
        char                 *base  = nullptr;
        size_t                count = 0;
        std::vector<Block>    inputs{}, outputs{};
        std::vector<uint64_t> counts{}, displacements{}; /* For a v-collective. */
        bool                  used = false, scratch = false;
    };

    size_t                   block_count(unsigned from, unsigned to) const;
    std::vector<Block>       lay_out(Buffer &buffer, bool incoming) const;
    void                     plan();
    void                     describe(Buffer &buffer, bool vector, ucc_coll_buffer_info_t *info,
                                      ucc_coll_buffer_info_v_t *info_v) const;
    size_t                   lead_bytes() const;
    size_t                   total_bytes(const Buffer &buffer) const;
    void                     paint(const Block &block, char *to) const;
    std::string              initial(const Buffer &buffer) const;
    std::string              current(const Buffer &buffer) const;
    testing::AssertionResult compare(const Buffer &buffer, const char *name, bool outputs) const;

    const size_t element_bytes;
    uint64_t     data_seed;
    Buffer       src, dst;
};

/* Runs the collective and expects the right result. */
void check(const Rank &rank, const Team &team, const Shape &shape,
           Allocator &src_memory = host_memory, Allocator &dst_memory = host_memory);

/* All ranks come here with the status of one call on `world`. If it has failed on some only,
 * expects the next to fail for that on all, and makes `world` anew. */
void go_on_after(Rank &rank, ucc_status_t status);

/* Many checks in one job. */
struct Matrix {
    std::vector<ucc_coll_type_t> collectives = all_collectives();
    Allocator                   *src_memory  = &host_memory;
    Allocator                   *dst_memory  = &host_memory;
    size_t                       most_bytes  = 300 << 10;

    /* Each collective `rounds` times, with random shapes. */
    void random(const Rank &rank, const Team &team, unsigned rounds) const;
    /* Each collective at this size, in place and not. */
    void at_size(const Rank &rank, const Team &team, size_t bytes) const;
    /* Each datatype with each of its operations, shared out among the reducing collectives. */
    void reductions(const Rank &rank, const Team &team) const;
};

#endif
