/* The core's datatypes: users' callbacks, refusals, and the choice of the host's kernels. */
#include "harness/job.h"

extern "C" {
#include "core/mem/datatype.h"
}
#include "components/mc/cpu/kernels.h"

#include <cstring>
#include <numeric>

namespace
{

ucc_status_t reduction_init(tutti_reduction_t *reduction, ucc_datatype_t datatype,
                            ucc_reduction_op_t op, uint32_t ranks)
{
    return tutti_reduction_recall(reduction, datatype, op, ranks)
               ? UCC_OK
               : tutti_reduction_resolve(reduction);
}

using Words = std::vector<uint32_t>;

/* It neither commutes nor associates, and is wrong if `dst` is the second operand. */
ucc_status_t append_digit(const ucc_reduce_cb_params_t *params)
{
    const size_t words = params->count * *static_cast<size_t *>(params->cb_ctx);
    auto        *dst   = static_cast<uint32_t *>(params->dst);
    EXPECT_EQ(1U, params->n_vectors);
    memmove(dst, params->src1, words * sizeof(uint32_t));
    for (size_t at = 0; at < words; at++)
        dst[at] = dst[at] * 10 + static_cast<const uint32_t *>(params->src2)[at];
    return UCC_OK;
}

ucc_generic_dt_ops_t reducing_ops(size_t *words)
{
    ucc_generic_dt_ops_t ops = {UCC_GENERIC_DT_OPS_FIELD_FLAGS,
                                UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE,
                                *words * sizeof(uint32_t)};
    ops.reduce               = {append_digit, words};
    return ops;
}

/* A type of one byte in every two, whose pack gives at most 3 bytes a call. The context counts the
 * states that are open. */
struct Strided {
    char  *buffer;
    size_t count;
    int   *open;
};

ucc_generic_dt_ops_t strided_ops()
{
    ucc_generic_dt_ops_t ops = {};
    ops.start_pack           = [](void *context, const void *buffer, size_t count) -> void           *{
        ++*static_cast<int *>(context);
        return new Strided{static_cast<char *>(const_cast<void *>(buffer)), count,
                           static_cast<int *>(context)};
    };
    ops.start_unpack = [](void *context, void *buffer, size_t count) {
        return strided_ops().start_pack(context, buffer, count);
    };
    ops.packed_size = [](void *state) { return static_cast<Strided *>(state)->count; };
    ops.pack        = [](void *state, size_t offset, void *dest, size_t room) {
        const Strided &from  = *static_cast<Strided *>(state);
        const size_t   bytes = std::min({room, from.count - offset, size_t(3)});
        for (size_t at = 0; at < bytes; at++)
            static_cast<char *>(dest)[at] = from.buffer[2 * (offset + at)];
        return bytes;
    };
    ops.unpack = [](void *state, size_t offset, const void *src, size_t bytes) {
        const Strided &to = *static_cast<Strided *>(state);
        if (offset + bytes > to.count)
            return UCC_ERR_INVALID_PARAM;
        for (size_t at = 0; at < bytes; at++)
            to.buffer[2 * (offset + at)] = static_cast<const char *>(src)[at];
        return UCC_OK;
    };
    ops.finish = [](void *state) {
        --*static_cast<Strided *>(state)->open;
        delete static_cast<Strided *>(state);
    };
    return ops;
}

struct UserType {
    explicit UserType(const ucc_generic_dt_ops_t &ops, void *context = nullptr)
    {
        EXPECT_OK(ucc_dt_create_generic(&ops, context, &handle));
    }
    UserType(const UserType &) = delete;
    ~UserType() { ucc_dt_destroy(handle); }

    ucc_datatype_t handle = 0;
};

/* The result goes to input `target`, or to a buffer of its own past the last. */
void check_fold(const tutti_reduction_t &reduction, size_t count, unsigned n, unsigned target)
{
    const size_t              words = count * reduction.element_bytes / sizeof(uint32_t);
    std::vector<Words>        buffers(n + 1, Words(words));
    std::vector<const void *> srcs;
    Words                     wanted(words);
    for (unsigned k = 0; k < n; k++) {
        std::iota(buffers[k].begin(), buffers[k].end(), k + 1);
        srcs.push_back(buffers[k].data());
        for (size_t at = 0; at < words; at++)
            wanted[at] = wanted[at] * 10 + buffers[k][at];
    }
    ASSERT_OK(reduction.run(&reduction, buffers[target].data(), srcs.data(), n, count,
                            TUTTI_REDUCE_FINAL));
    EXPECT_TRUE(buffers[target] == wanted) << n << " inputs, into " << target;
}

TEST(Datatypes, UsersCallbackFoldsInOrderIntoAnyInput)
{
    Job(1).run_bare([](Rank &) {
        for (size_t words : {1, 3, 1500}) {
            const UserType    type(reducing_ops(&words));
            tutti_reduction_t reduction;
            ASSERT_OK(reduction_init(&reduction, type.handle, UCC_OP_AVG, 4));
            for (unsigned n = 1; n <= 4; n++)
                for (unsigned target = 0; target <= n; target++)
                    check_fold(reduction, 2 + 2500 / words, n, target);
        }
    });
}

TEST(Datatypes, FailingCallbackIsAnErrorAndNeverAPass)
{
    Job(1).run_bare([](Rank &rank) {
        size_t               words = 1;
        ucc_generic_dt_ops_t ops   = reducing_ops(&words);
        static ucc_status_t  answer;
        ops.reduce.cb = [](const ucc_reduce_cb_params_t *) { return answer; };
        const UserType    type(ops);
        tutti_reduction_t reduction;
        uint32_t          values[2] = {};
        const void       *srcs[]    = {&values[0], &values[1]};
        ASSERT_OK(reduction_init(&reduction, type.handle, UCC_OP_SUM, 2));
        for (int status = UCC_ERR_IO_ERROR; status <= UCC_OPERATION_INITIALIZED; status++) {
            if ((answer = static_cast<ucc_status_t>(status)) == UCC_OK)
                continue;
            EXPECT_EQ(UCC_ERR_NO_MESSAGE, reduction.run(&reduction, values, srcs, 2, 1, 0));
            EXPECT_TRUE(mentions(rank.said(),
                                 {"reduce callback returned status " + std::to_string(status)}));
        }
    });
}

TEST(Datatypes, PackingWorksInPiecesAndFinishesEveryState)
{
    Job(1).run_bare([](Rank &rank) {
        int            open = 0;
        const UserType type(strided_ops(), &open);
        const char     spread[]   = "a.b.c.d.e.f.g.h.";
        char           packed[10] = "", back[] = "________________";
        size_t         bytes = 0;
        EXPECT_TRUE(tutti_datatype_packs(type.handle));
        EXPECT_OK(tutti_datatype_packed_bytes(type.handle, spread, 8, &bytes));
        EXPECT_EQ(8U, bytes);
        EXPECT_OK(tutti_datatype_pack(type.handle, spread, 8, 1, packed, 7));
        EXPECT_STREQ("bcdefgh", packed);
        EXPECT_OK(tutti_datatype_unpack(type.handle, back, 8, 2, packed, 3));
        EXPECT_STREQ("____b_c_d_______", back);

        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_datatype_pack(type.handle, spread, 8, 0, packed, 9));
        EXPECT_TRUE(mentions(rank.said(), {"pack callback", "offset 8"}));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, tutti_datatype_unpack(type.handle, back, 8, 0, packed, 9));
        EXPECT_TRUE(mentions(rank.said(), {"unpack callback"}));
        EXPECT_EQ(0, open);
    });
}

TEST(Datatypes, RefusalsNameTheirCause)
{
    Job(1).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_lib());
        size_t               words = 0;
        ucc_generic_dt_ops_t ops   = strided_ops();
        const UserType       plain(ops), empty(reducing_ops(&words));
        ops.mask   = UCC_GENERIC_DT_OPS_FIELD_FLAGS;
        ops.flags  = UCC_GENERIC_DT_OPS_FLAG_REDUCE;
        ops.reduce = {append_digit, &words};
        const UserType strided(ops);

        const struct {
            ucc_datatype_t     datatype;
            ucc_reduction_op_t op;
            ucc_status_t       status;
            const char        *cause;
        } refusals[] = {
            {UCC_DT_FLOAT32, UCC_OP_BXOR, UCC_ERR_NOT_SUPPORTED, "float32 has no operation bxor"},
            {UCC_DT_INT32, UCC_OP_LAST, UCC_ERR_INVALID_PARAM, "13 is not a reduction"},
            {UCC_PREDEFINED_DT(20), UCC_OP_SUM, UCC_ERR_INVALID_PARAM, "0xa0 is not a datatype"},
            {UCC_DATATYPE_GENERIC, UCC_OP_SUM, UCC_ERR_INVALID_PARAM, "0x1 is not a datatype"},
            {plain.handle, UCC_OP_SUM, UCC_ERR_NOT_SUPPORTED, "no reduce callback"},
            {strided.handle, UCC_OP_SUM, UCC_ERR_NOT_SUPPORTED, "not contiguous"},
            {empty.handle, UCC_OP_SUM, UCC_ERR_NOT_SUPPORTED, "empty"},
        };
        for (const auto &refusal : refusals) {
            tutti_reduction_t reduction;
            EXPECT_EQ(refusal.status, reduction_init(&reduction, refusal.datatype, refusal.op, 2));
            EXPECT_TRUE(mentions(rank.said(), {refusal.cause}));
        }

        ucc_datatype_t handle = 0;
        ops.unpack            = nullptr;
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_dt_create_generic(&ops, nullptr, &handle));
        EXPECT_TRUE(mentions(rank.said(), {"unpack", "CONTIG"}));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_dt_create_generic(nullptr, nullptr, &handle));
        EXPECT_TRUE(mentions(rank.said(), {"ops is NULL"}));
    });
}

TEST(Datatypes, SettingPicksTheInstructionSetOrWarns)
{
    for (const cpu_isa_t isa : {CPU_AUTO, CPU_AVX512, CPU_AVX2, CPU_NEON, CPU_PORTABLE})
        Job(1).env("UCC_MC_CPU_ISA", cpu_isa_names[isa]).run_bare([isa](Rank &rank) {
            ASSERT_OK(rank.open_lib());
            std::string chosen;
            tutti_mc_for(UCC_MEMORY_TYPE_HOST)
                ->describe([](void       *arg, const char *,
                              const char *value) { *static_cast<std::string *>(arg) = value; },
                           &chosen);
            EXPECT_EQ(cpu_isa_names[cpu_isa_usable(isa) ? isa : cpu_isa_best()], chosen);
            if (isa != CPU_AUTO && !cpu_isa_usable(isa)) {
                EXPECT_TRUE(mentions(rank.said(), {"UCC_MC_CPU_ISA", cpu_isa_names[isa], chosen}));
            }
        });
}

} // namespace
