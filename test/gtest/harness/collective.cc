/* One rank's part of a collective: guarded buffers, arguments, and the result that is due. */
#include "collective.h"

#include <ucc/api/tutti_ext.h>

#include <algorithm>
#include <cstring>

Allocator         host_memory;
MappableAllocator mappable_memory;

namespace
{

constexpr size_t   GUARD_BYTES = 256;
constexpr char     GUARD       = '\xa5';
constexpr unsigned RESULT      = ~0U; /* The owner of reduced data. */
/* Data repeats after this many elements, so a large call is cheap to check. It is prime, so that a
 * misplaced chunk still shows. */
constexpr size_t PERIOD = 251;

constexpr unsigned GATHERS         = UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_GATHERV;
constexpr unsigned SCATTERS        = UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV;
constexpr unsigned ALLGATHERS      = UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV;
constexpr unsigned ALLTOALLS       = UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_ALLTOALLV;
constexpr unsigned REDUCE_SCATTERS = UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV;
constexpr unsigned VECTOR_SRC      = UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_SCATTERV;
constexpr unsigned VECTOR_DST      = UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV |
                                UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_REDUCE_SCATTERV;
constexpr unsigned ONE_BLOCK = UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_BCAST;

const std::vector<ucc_coll_type_t> collectives = [] {
    std::vector<ucc_coll_type_t> all;
    for (unsigned bit = 1; bit < UCC_COLL_TYPE_LAST; bit *= 2)
        all.push_back(static_cast<ucc_coll_type_t>(bit));
    return all;
}();

void narrow(std::vector<uint64_t> &numbers)
{
    const std::vector<uint32_t> words(numbers.begin(), numbers.end());
    if (!words.empty())
        memcpy(numbers.data(), words.data(), words.size() * sizeof(words[0]));
}

std::string hex(const char *bytes, size_t count)
{
    std::string text;
    for (size_t i = 0; i < count; i++)
        text += {"0123456789abcdef"[bytes[i] >> 4 & 15], "0123456789abcdef"[bytes[i] & 15]};
    return text;
}

} // namespace

void *Allocator::allocate(size_t bytes)
{
    return malloc(bytes);
}

void Allocator::release(void *buffer, size_t /* bytes */)
{
    free(buffer);
}

void *MappableAllocator::allocate(size_t bytes)
{
    void *buffer = nullptr;
    EXPECT_OK(tutti_mem_alloc(bytes, &buffer));
    return buffer;
}

void MappableAllocator::release(void *buffer, size_t /* bytes */)
{
    EXPECT_OK(tutti_mem_free(buffer));
}

void Allocator::copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

const std::vector<ucc_coll_type_t> &all_collectives()
{
    return collectives;
}

const char *collective_name(ucc_coll_type_t type)
{
    static const char *const names[] = {
        "allgather",      "allgatherv",      "allreduce", "alltoall", "alltoallv", "barrier",
        "bcast",          "fanin",           "fanout",    "gather",   "gatherv",   "reduce",
        "reduce_scatter", "reduce_scatterv", "scatter",   "scatterv"};
    return names[__builtin_ctz(type)];
}

bool reduces(ucc_coll_type_t type)
{
    return type & (UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE | REDUCE_SCATTERS);
}

bool has_root(ucc_coll_type_t type)
{
    return type & (GATHERS | SCATTERS | UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_REDUCE |
                   UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT);
}

bool has_data(ucc_coll_type_t type)
{
    return !(type & (UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT));
}

std::string Shape::text() const
{
    return collective_name(type) + (" count=" + std::to_string(count)) + " " +
           type_of(datatype).name + (reduces(type) ? std::string(" ") + op_name(op) : "") +
           (has_root(type) ? " root=" + std::to_string(root) : "") + (in_place ? " in_place" : "") +
           " shift=" + std::to_string(shift) + (narrow ? " narrow" : "") +
           (unknown ? " unknown" : "") + (junk ? " junk" : "") + " seed=" + std::to_string(seed);
}

Shape random_shape(Random &random, ucc_coll_type_t type, unsigned ranks, size_t bytes)
{
    const Type &element = all_types()[random.below(all_types().size())];
    Shape       shape   = {type};

    /* A threshold may apply to one block or to all of them. */
    const size_t blocks = type & ONE_BLOCK || (bytes < 1024 && random.one_in(2)) ? 1 : ranks;
    shape.count         = (bytes / blocks + element.bytes - 1) / element.bytes;
    shape.datatype      = element.datatype;
    do
        shape.op = static_cast<ucc_reduction_op_t>(random.below(UCC_OP_LAST));
    while (!element.has(shape.op));
    shape.root     = random.below(ranks);
    shape.in_place = random.one_in(3);
    shape.seed     = random.next() >> 32;
    shape.shift    = random.one_in(2) ? random.below(8) : 0;
    shape.narrow   = random.one_in(2);
    shape.unknown  = random.one_in(2);
    shape.junk     = random.one_in(2);
    return shape;
}

Shape disagreeing_shape(Random &random, const Shape &shape, unsigned ranks)
{
    for (;;) {
        const ucc_coll_type_t type = all_collectives()[random.below(all_collectives().size())];
        const Shape drawn = random_shape(random, type, ranks, random_bytes(random, 300000));
        Shape       other = shape;

        switch (random.below(6)) {
        case 0:
            other.type = drawn.type;
            break;
        case 1:
            other.count += has_data(shape.type);
            break;
        case 2:
            other.count = has_data(shape.type) ? drawn.count : shape.count;
            break;
        case 3:
            other.root = has_root(shape.type) ? drawn.root : shape.root;
            break;
        case 4:
            other.op = reduces(shape.type) ? drawn.op : shape.op;
            break;
        default:
            other.datatype = reduces(shape.type) ? drawn.datatype : shape.datatype;
        }
        if (type_of(other.datatype).has(other.op) && other.text() != shape.text())
            return other;
    }
}

size_t random_bytes(Random &random, size_t most)
{
    static const size_t edges[] = {0,       8,        48,       112,       256,     1 << 10,
                                   4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 3 << 20};
    const size_t        fitting = std::upper_bound(edges, std::end(edges), most) - edges;
    const size_t        edge    = edges[random.below(fitting)];

    switch (edge ? random.below(4) : 0) {
    case 0:
        return edge;
    case 1:
        return edge - 1 - random.below(8);
    case 2:
        return edge + 1 + random.below(8);
    default:
        return std::min(most, edge / 2 + random.below(2 * edge));
    }
}

Collective::Collective(const Shape &shape, const Team &team, Allocator &src_memory,
                       Allocator &dst_memory)
    : shape(shape), team(team), element_bytes(type_of(shape.datatype).bytes),
      data_seed(shape.seed), src{&src_memory}, dst{&dst_memory}
{
    const bool rooted_away = has_root(shape.type) && team.rank != shape.root;

    args.mask      = UCC_COLL_ARGS_FIELD_FLAGS;
    args.coll_type = shape.type;
    args.op        = shape.junk && !reduces(shape.type) ? UCC_OP_LAST : shape.op;
    args.root      = shape.junk && !has_root(shape.type) ? 1000 + team.rank : shape.root;
    if (!shape.narrow)
        args.flags |= UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    /* Away from the root, some clients set the flag and some do not. */
    if (shape.in_place && has_data(shape.type) && shape.type != UCC_COLL_TYPE_BCAST &&
        (!rooted_away || shape.junk))
        args.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE;

    plan();
    describe(src, shape.type & VECTOR_SRC, &args.src.info, &args.src.info_v);
    describe(dst, shape.type & VECTOR_DST, &args.dst.info, &args.dst.info_v);
    refill(shape.seed);
}

Collective::~Collective()
{
    if (request) {
        EXPECT_OK(ucc_collective_finalize(request));
    }
    for (const Buffer *buffer : {&src, &dst})
        if (buffer->used)
            buffer->memory->release(buffer->base, total_bytes(*buffer));
}

/* Outside an alltoall, a rank's one block goes from itself to itself. */
size_t Collective::block_count(unsigned from, unsigned to) const
{
    if (!(shape.type & (VECTOR_SRC | VECTOR_DST)))
        return shape.count;
    if (shape.in_place && from > to) /* What a pair exchanges has the same size both ways. */
        std::swap(from, to);
    const uint64_t random = mix(mix(shape.seed, from), to);
    return random % 5 == 0   ? 0
           : random % 5 == 1 ? shape.count
                             : (random >> 8) % (2 * shape.count + 1);
}

/* Gives the buffer one block for each rank. */
std::vector<Collective::Block> Collective::lay_out(Buffer &buffer, bool incoming) const
{
    const bool         scattered = shape.type & (VECTOR_SRC | VECTOR_DST) & ~REDUCE_SCATTERS;
    Random             random(mix(shape.seed, 2 * team.rank + (&buffer == &dst)));
    const Members      order = random.order(team.size);
    std::vector<Block> blocks(team.size);

    buffer.used  = true;
    buffer.count = 0;
    buffer.counts.resize(team.size);
    buffer.displacements.resize(team.size);
    for (unsigned i = 0; i < team.size; i++) {
        const unsigned peer  = scattered ? order[i] : i;
        const unsigned from  = shape.type & ALLTOALLS && !incoming ? team.rank : peer;
        const unsigned to    = shape.type & ALLTOALLS && incoming ? team.rank : peer;
        const size_t   count = block_count(from, to);

        buffer.count += scattered ? random.below(3) : 0;
        blocks[peer]               = {buffer.count, count, from * team.size + to, 0};
        buffer.counts[peer]        = count;
        buffer.displacements[peer] = buffer.count;
        buffer.count += count;
    }
    return blocks;
}

/* Says what each buffer holds before the call and after it. */
void Collective::plan()
{
    const bool root     = !has_root(shape.type) || team.rank == shape.root;
    const bool in_place = shape.in_place && root;
    const auto single   = [](Buffer &buffer, Block block) {
        buffer.used  = true;
        buffer.count = block.count;
        block.at     = 0;
        return std::vector<Block>{block};
    };
    const Block own = {0, block_count(team.rank, team.rank), team.rank * (team.size + 1), 0};
    Buffer     &in  = in_place ? dst : src;

    if (shape.type == UCC_COLL_TYPE_BCAST) {
        (root ? src.inputs : src.outputs) = single(src, {0, shape.count, shape.root, 0});
    } else if (shape.type & ONE_BLOCK) {
        in.inputs = single(in, {0, shape.count, team.rank, 0});
        if (root)
            dst.outputs = single(dst, {0, shape.count, RESULT, 0});
    } else if (shape.type & (GATHERS | ALLGATHERS)) {
        if (root)
            dst.outputs = lay_out(dst, true);
        in.inputs = in_place ? std::vector<Block>{dst.outputs[team.rank]} : single(src, own);
    } else if (shape.type & SCATTERS) {
        if (root)
            src.inputs = lay_out(src, false);
        if (!in_place)
            dst.outputs = single(dst, own);
    } else if (shape.type & ALLTOALLS) {
        in.inputs   = lay_out(in, false);
        dst.outputs = lay_out(dst, true);
    } else if (shape.type & REDUCE_SCATTERS) {
        const size_t at     = lay_out(dst, true)[team.rank].at;
        const Block  result = {at, own.count, RESULT, at};
        in.inputs           = single(in, {0, dst.count, team.rank, 0});
        dst.outputs         = in_place ? std::vector<Block>{result} : single(dst, result);
        dst.scratch         = in_place;
        dst.displacements.clear();
    }
}

void Collective::describe(Buffer &buffer, bool vector, ucc_coll_buffer_info_t *info,
                          ucc_coll_buffer_info_v_t *info_v) const
{
    const ucc_memory_type_t mem_type =
        shape.unknown ? UCC_MEMORY_TYPE_UNKNOWN : buffer.memory->mem_type();
    char *start = nullptr;

    if (!buffer.used && shape.junk) {
        memset(info_v, 0x7b, sizeof(*info_v));
        return;
    }
    if (buffer.used) {
        buffer.base = static_cast<char *>(buffer.memory->allocate(total_bytes(buffer)));
        start       = buffer.base + lead_bytes();
    }
    if (shape.narrow) {
        narrow(buffer.counts);
        narrow(buffer.displacements);
    }
    if (vector)
        *info_v = {start, buffer.counts.data(),
                   buffer.displacements.empty() ? nullptr : buffer.displacements.data(),
                   shape.datatype, mem_type};
    else
        *info = {start, buffer.count, shape.datatype, mem_type};
}

size_t Collective::lead_bytes() const
{
    return GUARD_BYTES + shape.shift * element_bytes;
}

size_t Collective::total_bytes(const Buffer &buffer) const
{
    return lead_bytes() + buffer.count * element_bytes + GUARD_BYTES;
}

void Collective::paint(const Block &block, char *to) const
{
    const Reduction reduction(shape.datatype, shape.op, team.size, data_seed);
    const size_t    bytes = block.count * element_bytes;
    size_t          done  = std::min(block.count, PERIOD) * element_bytes;

    for (size_t i = 0; i * element_bytes < done; i++) {
        const size_t index   = (block.first + i) % PERIOD;
        char        *element = to + i * element_bytes;

        if (block.owner == RESULT) {
            reduction.result(index, element);
        } else if (reduces(shape.type)) {
            reduction.input(block.owner, index, element);
        } else {
            const uint64_t random   = mix(mix(data_seed, block.owner), index);
            const uint64_t words[4] = {random, ~random, random * 3, random * 5};
            memcpy(element, words, element_bytes);
        }
    }
    for (; done < bytes; done *= 2)
        memcpy(to + done, to, std::min(done, bytes - done));
}

std::string Collective::initial(const Buffer &buffer) const
{
    std::string image(total_bytes(buffer), GUARD);
    for (const Block &block : buffer.inputs)
        paint(block, &image[lead_bytes() + block.at * element_bytes]);
    return image;
}

std::string Collective::current(const Buffer &buffer) const
{
    std::string image(buffer.used ? total_bytes(buffer) : 0, 0);
    if (buffer.used)
        buffer.memory->copy(image.data(), buffer.base, image.size());
    return image;
}

void Collective::refill(uint64_t seed)
{
    data_seed = seed;
    for (const Buffer *buffer : {&src, &dst})
        if (buffer->used)
            buffer->memory->copy(buffer->base, initial(*buffer).data(), total_bytes(*buffer));
}

testing::AssertionResult Collective::compare(const Buffer &buffer, const char *name,
                                             bool outputs) const
{
    if (!buffer.used)
        return testing::AssertionSuccess();

    const Reduction   reduction(shape.datatype, shape.op, team.size, data_seed);
    const std::string got      = current(buffer);
    std::string       expected = initial(buffer);
    const auto excuse = [&](size_t at, size_t bytes) { memcpy(&expected[at], &got[at], bytes); };

    if (buffer.scratch)
        excuse(lead_bytes(), buffer.count * element_bytes);
    for (const Block &block : buffer.outputs) {
        const size_t start = lead_bytes() + block.at * element_bytes;
        const size_t bytes = block.count * element_bytes;

        outputs ? paint(block, &expected[start]) : excuse(start, bytes);
        if (block.owner != RESULT || memcmp(&expected[start], &got[start], bytes) == 0)
            continue;
        for (size_t at = start; at < start + bytes && reduction.same(&got[at], &expected[at]);
             at += element_bytes)
            excuse(at, element_bytes);
    }
    if (got == expected)
        return testing::AssertionSuccess();

    const size_t byte = std::mismatch(got.begin(), got.end(), expected.begin()).first - got.begin();
    const size_t at   = byte - byte % element_bytes;
    return testing::AssertionFailure()
           << name << " element "
           << (static_cast<long>(at) - static_cast<long>(lead_bytes())) /
                  static_cast<long>(element_bytes)
           << " of " << buffer.count << " holds " << hex(&got[at], element_bytes) << ", not "
           << hex(&expected[at], element_bytes) << ", on rank " << team.rank << " of " << team.size
           << " after " << shape.text();
}

testing::AssertionResult Collective::correct() const
{
    const testing::AssertionResult result = compare(dst, "dst", true);
    return result ? compare(src, "src", true) : result;
}

testing::AssertionResult Collective::in_bounds() const
{
    const testing::AssertionResult result = compare(dst, "dst", false);
    return result ? compare(src, "src", false) : result;
}

std::string Collective::snapshot() const
{
    return current(src) + current(dst);
}

ucc_status_t Collective::start()
{
    const ucc_status_t status =
        request ? UCC_OK : ucc_collective_init(&args, &request, team.handle);

    if (status == UCC_OK)
        return dst.memory->post(request);
    request = nullptr;
    return status;
}

ucc_status_t Collective::finish(const Rank &rank)
{
    const ucc_status_t status = rank.wait(request);

    if (!(args.flags & UCC_COLL_ARGS_FLAG_PERSISTENT)) {
        EXPECT_OK(ucc_collective_finalize(request));
        request = nullptr;
    }
    return status;
}

ucc_status_t Collective::run(const Rank &rank)
{
    const ucc_status_t status = start();
    return status == UCC_OK ? finish(rank) : status;
}

void check(const Rank &rank, const Team &team, const Shape &shape, Allocator &src_memory,
           Allocator &dst_memory)
{
    rank.doing(shape.text());
    Collective collective(shape, team, src_memory, dst_memory);
    ASSERT_OK(collective.start());
    ASSERT_OK(collective.finish(rank));
    EXPECT_TRUE(collective.correct());
}

void go_on_after(Rank &rank, ucc_status_t status)
{
    if (rank.gather(status < 0) == std::vector<uint64_t>(rank.size, status < 0))
        return;
    rank.doing("a call after one that has failed on some ranks only");
    EXPECT_EQ(UCC_ERR_INVALID_PARAM,
              Collective({UCC_COLL_TYPE_ALLREDUCE, 3}, rank.world).run(rank));
    rank.meet();
    ASSERT_OK(rank.destroy_team(rank.world));
    rank.world = rank.make_team(rank.everyone());
}

void Matrix::random(const Rank &rank, const Team &team, unsigned rounds) const
{
    Random random(mix(rank.seed, team.size));

    for (unsigned round = 0; round < rounds; round++)
        for (const unsigned i : random.order(collectives.size())) {
            const size_t bytes = random_bytes(random, most_bytes);
            check(rank, team, random_shape(random, collectives[i], team.size, bytes), *src_memory,
                  *dst_memory);
        }
}

void Matrix::at_size(const Rank &rank, const Team &team, size_t bytes) const
{
    Random random(mix(rank.seed, bytes));

    for (const ucc_coll_type_t type : collectives)
        for (const bool in_place : {false, true}) {
            Shape shape    = random_shape(random, type, team.size, bytes);
            shape.in_place = in_place;
            check(rank, team, shape, *src_memory, *dst_memory);
        }
}

void Matrix::reductions(const Rank &rank, const Team &team) const
{
    Random                       random(mix(rank.seed, team.size));
    std::vector<ucc_coll_type_t> reducing;

    std::copy_if(collectives.begin(), collectives.end(), std::back_inserter(reducing), reduces);
    for (const Type &type : all_types())
        for (unsigned op = 0; op < UCC_OP_LAST; op++) {
            if (!type.has(static_cast<ucc_reduction_op_t>(op)))
                continue;
            Shape shape =
                random_shape(random, reducing[random.below(reducing.size())], team.size, 0);
            shape.datatype = type.datatype;
            shape.op       = static_cast<ucc_reduction_op_t>(op);
            shape.count    = 1 + random.below(random.one_in(2) ? 8 : 300);
            check(rank, team, shape, *src_memory, *dst_memory);
        }
}
