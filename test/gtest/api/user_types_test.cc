/* Collectives on users' datatypes. */
#include "../harness/routes.h"

#include <cstring>
#include <deque>

namespace
{

/* A user's type that packs: its elements are the 32-bit words at even places. */
struct EveryOther {
    char  *buffer;
    size_t count;

    static inline std::atomic<int> open_states{0};

    char &byte(size_t offset) const { return buffer[offset / 4 * 8 + offset % 4]; }

    static ucc_datatype_t create()
    {
        ucc_generic_dt_ops_t ops{};
        ucc_datatype_t       datatype = 0;

        ops.start_pack = [](void *, const void *buffer, size_t count) -> void * {
            open_states++;
            return new EveryOther{static_cast<char *>(const_cast<void *>(buffer)), count};
        };
        ops.start_unpack = [](void *, void *buffer, size_t count) -> void * {
            open_states++;
            return new EveryOther{static_cast<char *>(buffer), count};
        };
        ops.packed_size = [](void *state) { return static_cast<EveryOther *>(state)->count * 4; };
        ops.pack        = [](void *state, size_t offset, void *to, size_t room) {
            const auto  &self  = *static_cast<EveryOther *>(state);
            const size_t bytes = std::min({room, self.count * 4 - offset, size_t{1001}});
            for (size_t i = 0; i < bytes; i++)
                static_cast<char *>(to)[i] = self.byte(offset + i);
            return bytes;
        };
        ops.unpack = [](void *state, size_t offset, const void *from, size_t bytes) {
            for (size_t i = 0; i < bytes; i++)
                static_cast<EveryOther *>(state)->byte(offset + i) =
                    static_cast<const char *>(from)[i];
            return UCC_OK;
        };
        ops.finish = [](void *state) {
            open_states--;
            delete static_cast<EveryOther *>(state);
        };
        EXPECT_OK(ucc_dt_create_generic(&ops, nullptr, &datatype));
        return datatype;
    }
};

/* Stands in for one side of an int32 collective, with a gap after each element. */
class SpreadSide
{
public:
    SpreadSide(ucc_coll_buffer_info_t &info, ucc_coll_buffer_info_v_t &info_v, bool vector,
               unsigned ranks, ucc_datatype_t datatype)
        : dense(static_cast<int32_t *>(info.buffer))
    {
        size_t count = vector || !dense ? 0 : info.count;
        for (unsigned i = 0; i < ranks && vector && dense; i++)
            count = std::max(count, info_v.counts[i] +
                                        (info_v.displacements ? info_v.displacements[i] : count));
        spread.assign(2 * count, GAP);
        for (size_t i = 0; i < count; i++)
            spread[2 * i] = dense[i];
        info.buffer                                = spread.data();
        (vector ? info_v.datatype : info.datatype) = datatype;
    }

    void copy_back() const
    {
        for (size_t i = 0; i < spread.size() / 2; i++) {
            dense[i] = spread[2 * i];
            ASSERT_EQ(GAP, spread[2 * i + 1]);
        }
    }

private:
    static constexpr int32_t GAP = 0x5eed;
    int32_t                 *dense;
    std::vector<int32_t>     spread;
};

/* A user's contiguous type that adds as uint64 does. */
ucc_datatype_t create_adder()
{
    ucc_generic_dt_ops_t ops{};
    ucc_datatype_t       datatype = 0;

    ops.mask        = UCC_GENERIC_DT_OPS_FIELD_FLAGS;
    ops.flags       = UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE;
    ops.contig_size = sizeof(uint64_t);
    ops.reduce.cb   = [](const ucc_reduce_cb_params_t *params) {
        for (size_t i = 0; i < params->count; i++) {
            uint64_t sum = static_cast<uint64_t *>(params->src1)[i];
            for (size_t vector = 0; vector < params->n_vectors; vector++)
                sum += static_cast<uint64_t *>(params->src2)[vector * params->stride / 8 + i];
            static_cast<uint64_t *>(params->dst)[i] = sum;
        }
        return UCC_OK;
    };
    EXPECT_OK(ucc_dt_create_generic(&ops, nullptr, &datatype));
    return datatype;
}

bool has_vector_src(ucc_coll_type_t type)
{
    return type & (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_SCATTERV);
}

bool has_vector_dst(ucc_coll_type_t type)
{
    return type & (UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_ALLGATHERV |
                   UCC_COLL_TYPE_REDUCE_SCATTERV);
}

} // namespace

ROUTED_SUITE(UserTypes, EVERY_ROUTE);

TEST_P(UserTypes, AContiguousUserTypeIsMovedAndReducedByItsCallback)
{
    job_of(5).run([](Rank &rank) {
        const ucc_datatype_t adder = create_adder();
        for (const size_t count : {2, 9000})
            for (const ucc_coll_type_t type : all_collectives()) {
                Collective call({type, count, UCC_DT_UINT64, UCC_OP_SUM, 3, count > 2}, rank.world);
                rank.doing(call.shape.text());
                (has_vector_src(type) ? call.args.src.info_v.datatype
                                      : call.args.src.info.datatype) = adder;
                (has_vector_dst(type) ? call.args.dst.info_v.datatype
                                      : call.args.dst.info.datatype) = adder;
                ASSERT_OK(rank.call(rank.world, call.args));
                EXPECT_TRUE(call.correct());
            }
        ucc_dt_destroy(adder);
    });
}

TEST_P(UserTypes, ATypeThatPacksMayBeUsedOnSomeRanksOnly)
{
    job_of(3).run([](Rank &rank) {
        const ucc_datatype_t spread = EveryOther::create();
        Random               random(rank.seed);

        for (const ucc_coll_type_t type : all_collectives())
            for (unsigned packers = 1; packers < 8 && has_data(type) && !reduces(type); packers++) {
                Shape shape    = {type, packers % 2 ? 3U : 5000U};
                shape.root     = random.below(rank.size);
                shape.in_place = random.one_in(3);
                shape.seed     = packers;
                Collective      call(shape, rank.world);
                ucc_coll_args_t args = call.args;
                rank.doing(shape.text());

                std::deque<SpreadSide> sides;
                if (packers >> rank.id & 1) {
                    sides.emplace_back(args.src.info, args.src.info_v, has_vector_src(type), 3,
                                       spread);
                    sides.emplace_back(args.dst.info, args.dst.info_v, has_vector_dst(type), 3,
                                       spread);
                }
                ASSERT_OK(rank.call(rank.world, args));
                for (const SpreadSide &side : sides)
                    side.copy_back();
                EXPECT_TRUE(call.correct());
                EXPECT_EQ(0, EveryOther::open_states);
            }
        ucc_dt_destroy(spread);
    });
}
