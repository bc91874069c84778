/* The library object, the config calls, and the parsers behind them. */
#include "harness/job.h"

extern "C" {
#include "core/config/config.h"
#include "utils/text.h"
}

#include <algorithm>
#include <climits>
#include <cmath>
#include <tuple>

namespace
{

using Rule = std::tuple<ucc_coll_type_t, uint64_t, size_t, size_t, uint32_t, uint32_t, long>;

constexpr uint64_t ANY_MEMORY = UCC_MASK(UCC_MEMORY_TYPE_LAST);

/* A context's config, whose tl/shm takes the TUNE strings. */
class Config
{
public:
    explicit Config(Rank &rank)
    {
        EXPECT_OK(rank.open_lib());
        EXPECT_OK(ucc_context_config_read(rank.lib, nullptr, &handle));
        /* The one part that has rules now is tl/shm's. */
        EXPECT_OK(set_tune("1"));
        while (handle->config.parts[part].tune.count == 0)
            part++;
    }
    Config(const Config &) = delete;
    ~Config() { ucc_context_config_release(handle); }

    ucc_status_t set_tune(const std::string &text) const
    {
        return ucc_context_config_modify(handle, "tl/shm", "TUNE", text.c_str());
    }
    const tutti_tune_t &tune() const { return handle->config.parts[part].tune; }

    std::vector<Rule> rules(const std::string &text) const
    {
        std::vector<Rule> found;
        EXPECT_OK(set_tune(text)) << text;
        for (const auto *r = tune().rules; r < tune().rules + tune().count; r++)
            found.emplace_back(r->coll_type, r->mem_types, r->min_bytes, r->max_bytes, r->min_ranks,
                               r->max_ranks, r->has_score ? long(r->score) : -1L);
        return found;
    }

    std::string printed() const
    {
        char  *text;
        size_t bytes;
        FILE  *stream = open_memstream(&text, &bytes);
        ucc_context_config_print(handle, stream, nullptr, UCC_CONFIG_PRINT_CONFIG);
        fclose(stream);
        std::string copy(text);
        free(text);
        return copy;
    }

    ucc_context_config_h handle = nullptr;

private:
    size_t part = 0;
};

long lines(const std::string &text)
{
    return std::count(text.begin(), text.end(), '\n');
}

} // namespace

TEST(Lib, ServesEveryMinorVersionOfTheApi)
{
    Job(1).run_bare([](Rank &rank) {
        const ucc_lib_params_t params = {};
        ucc_lib_config_h       config;
        ucc_lib_h              lib;
        ASSERT_OK(ucc_lib_config_read(nullptr, nullptr, &config));
        ASSERT_OK(ucc_init_version(1, 9, &params, config, &lib));
        ASSERT_OK(ucc_finalize(lib));
        EXPECT_EQ(UCC_ERR_NOT_SUPPORTED, ucc_init_version(2, 0, &params, config, &lib));
        EXPECT_TRUE(mentions(rank.said(), {"2.0", "1.x"}));
        ASSERT_OK(ucc_init_version(1, 2, &params, config, &lib));
        ucc_lib_config_release(config);
        EXPECT_OK(ucc_finalize(lib));
    });
}

TEST(Lib, AFinalizedHandleIsRefusedAndTheLineIsPrintedOnce)
{
    Job(1).run_bare([](Rank &rank) {
        ASSERT_OK(rank.open_lib());
        ucc_lib_h      lib  = rank.lib;
        ucc_lib_attr_t attr = {};
        rank.close();
        for (int i = 0; i < 3; i++)
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_finalize(lib));
        EXPECT_EQ(1, lines(rank.said()));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, ucc_lib_get_attr(lib, &attr));
        EXPECT_TRUE(mentions(rank.said(), {"not open"}));
    });
}

TEST(Config, ACallersPrefixWinsAndItsOwnVariablesPassInSilence)
{
    Job job(1);
    job.env("UCC_ESTIMATED_NUM_EPS", "1").env("TORCH_UCC_ESTIMATED_NUM_EPS", "2");
    job.env("UCC_ESTIMATED_NUM_PPN", "3").env("OMPI_UCC_ESTIMATED_NUM_PPN", "4");
    job.env("TORCH_UCC_BLOCKING_WAIT", "none").env("TORCH_UCC_SHARED_COMM", "1");
    job.env("TORCH_UCC_PROFILING_ENABLE", "0").env("TORCH_UCC_COLL_TRAC", "info");
    job.run_bare([](Rank &rank) {
        const ucc_lib_params_t params = {};
        ucc_lib_config_h       lib_config;
        ucc_context_config_h   config;
        ASSERT_OK(ucc_lib_config_read("TORCH", nullptr, &lib_config));
        ASSERT_OK(ucc_lib_config_modify(lib_config, "CLS", "basic"));
        ASSERT_OK(ucc_init(&params, lib_config, &rank.lib));
        ucc_lib_config_release(lib_config);
        ASSERT_OK(ucc_context_config_read(rank.lib, nullptr, &config));
        EXPECT_EQ(2U, config->config.core.estimated_eps);
        EXPECT_EQ(3U, config->config.core.estimated_ppn);
        EXPECT_FALSE(config->config.core.hierarchy);
        ucc_context_config_release(config);

        const std::string said = rank.said();
        EXPECT_EQ(1, lines(said));
        EXPECT_TRUE(mentions(said, {"the nearest is TORCH_UCC_COLL_TRACE"}));
    });
}

TEST(Config, ModifyOverridesTheEnvironmentAndARefusalChangesNothing)
{
    Job(1).env("UCC_ESTIMATED_NUM_EPS", "1").run_bare([](Rank &rank) {
        const Config config(rank);
        const auto   modify = [&](const char *component, const char *name, const char *value) {
            return ucc_context_config_modify(config.handle, component, name, value);
        };
        for (const char *name : {"ESTIMATED_NUM_EPS", "ESTIMATED_NUM_PPN", "NODE_LOCAL_ID"}) {
            EXPECT_OK(modify(nullptr, name, "7"));
            EXPECT_TRUE(mentions(config.printed(), {std::string("UCC_") + name + "=7\n"}));
        }
        EXPECT_OK(modify("tl/self,tl/shm", "tune", "5"));
        EXPECT_OK(modify("cl/basic", "TLS", "^nccl"));
        EXPECT_OK(modify(nullptr, "THROTTLE_PROGRESS", "1"));
        const std::string before = config.printed();
        EXPECT_TRUE(mentions(before, {"SELF_TUNE=5\n", "SHM_TUNE=5\n", "UCC_TLS=^nccl\n"}));

        EXPECT_EQ(UCC_ERR_NOT_FOUND, modify("tl/sharp", "TUNE", "0"));
        EXPECT_EQ("", rank.said());
        EXPECT_EQ(UCC_ERR_NOT_FOUND, modify("tl/shm", "TUNA", "0"));
        EXPECT_TRUE(mentions(rank.said(), {"TL_SHM_TUNA", "TL_SHM_TUNE"}));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, modify(nullptr, "ESTIMATED_NUM_EPS", "many"));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, modify("shm", "TUNE", "0"));
        EXPECT_EQ(UCC_ERR_INVALID_PARAM, modify(nullptr, nullptr, "0"));
        EXPECT_EQ(3, lines(rank.said()));
        EXPECT_EQ(before, config.printed());
    });
}

TEST(Tune, ATokenGivesARuleForEachCombination)
{
    Job(1).run_bare([](Rank &rank) {
        const Config            config(rank);
        const uint64_t          managed = UCC_BIT(UCC_MEMORY_TYPE_CUDA_MANAGED);
        const std::vector<Rule> meant   = {
              {UCC_COLL_TYPE_BCAST, managed | 1, 0, 4096, 2, 8, UINT_MAX},
              {UCC_COLL_TYPE_BCAST, managed | 1, 1 << 20, SIZE_MAX, 2, 8, UINT_MAX},
              {UCC_COLL_TYPE_REDUCE_SCATTER, ANY_MEMORY, 0, SIZE_MAX, 4, 4, 0},
              {UCC_COLL_TYPE_REDUCE_SCATTER, ANY_MEMORY, 0, SIZE_MAX, 16, UINT32_MAX, 0}};
        for (const char *text :
             {"bcast:0-4k,1m-inf:host,cuda_managed:[2-8]:inf#reduce_scatter:[4,16-inf]:0",
              "INF:[2-8]:Host,CudaManaged:0-4KB,1MiB-Inf:Bcast#0:[4,16-INF]:Reduce_Scatter#",
              " 'bcast : 0 - 4 K, 1M - inf : host, cuda-managed : [ 2 - 8 ] : inf #\r\n"
              "  reduce-scatter : [4, 16-inf] : 0' "})
            EXPECT_EQ(meant, config.rules(text)) << text;
        EXPECT_EQ(16U, config.rules("3").size());
        EXPECT_EQ(0U, config.rules("").size());

        ASSERT_OK(config.set_tune("allreduce:@1#allreduce:@SRA_Knomial#allreduce:@knomial"));
        const tutti_tune_rule_t *rules = config.tune().rules;
        EXPECT_FALSE(rules[0].has_score);
        EXPECT_EQ(rules[0].choice.algorithm, rules[1].choice.algorithm);
        EXPECT_NE(rules[0].choice.algorithm, rules[2].choice.algorithm);
        EXPECT_OK(ucc_context_config_modify(config.handle, "tl/self", "TUNE", "allgather:@auto"));
    });
}

TEST(Tune, AMistakeIsNamedInOneLine)
{
    Job(1).run_bare([](Rank &rank) {
        const Config config(rank);
        std::string  many;
        for (int i = 0; i < 300; i++)
            many += "1#";
        const std::pair<std::string, std::string> mistakes[] = {
            {"alreduce:0", "'alreduce' is no collective"},
            {"allreduce:ring", "nor starts with @"},
            {"allreduce:0-4k", "neither a score nor"},
            {"allreduce:4k:1", "'4k' is no score, and no range"},
            {"allreduce:8k-4k:1", "ends before it starts"},
            {"allreduce:0-99999999999T:1", "no range"},
            {"allreduce:[2-8:1", "lacks its ]"},
            {"allreduce:[]:1", "empty list"},
            {"allreduce,host:1", "needs ':'"},
            {"allreduce:1:bcast:2", "given twice"},
            {"allreduce:@rign", " ring"},
            {"@nothing", "ucc_info -A"},
            {many, "more than 4096"}};
        for (const auto &[text, cause] : mistakes) {
            EXPECT_EQ(UCC_ERR_INVALID_PARAM, config.set_tune(text)) << text;
            const std::string said = rank.said();
            EXPECT_TRUE(mentions(said, {"UCC_TL_SHM_TUNE", cause}));
            EXPECT_EQ(1, lines(said));
        }
    });
}

TEST(Text, SizesAndTimesTakeTheirUnits)
{
    const std::pair<const char *, size_t> sizes[] = {{"0", 0},
                                                     {"512b", 512},
                                                     {"4k", 4096},
                                                     {"4KB", 4096},
                                                     {"4 KiB", 4096},
                                                     {"1.5M", 3 << 19},
                                                     {"2t", size_t{2} << 40},
                                                     {"INF", SIZE_MAX},
                                                     {"010", 10},
                                                     {"18446744073709551615", SIZE_MAX}};
    const std::pair<const char *, double> times[] = {
        {"2", 2}, {"1.5s", 1.5}, {"20 MS", 0.02}, {"50us", 5e-5}, {"1e-3", 1e-3}, {"2m", 120}};
    size_t   bytes;
    double   seconds;
    unsigned number;

    for (const auto &[text, meant] : sizes)
        EXPECT_TRUE(tutti_text_to_bytes(text, &bytes) && bytes == meant) << text;
    for (const auto &[text, meant] : times)
        EXPECT_TRUE(tutti_text_to_seconds(text, &seconds) && std::abs(seconds / meant - 1) < 1e-12)
            << text;
    for (const char *text : {"", ".", "k", "-1", "nan", "4,096", "4 4", "4kk", "4x"}) {
        EXPECT_FALSE(tutti_text_to_bytes(text, &bytes)) << text;
        EXPECT_FALSE(tutti_text_to_seconds(text, &seconds)) << text;
        EXPECT_FALSE(tutti_text_to_uint(text, &number)) << text;
    }
    EXPECT_FALSE(tutti_text_to_bytes("4.096", &bytes));
    EXPECT_FALSE(tutti_text_to_bytes("18446744073709551616", &bytes));
    EXPECT_FALSE(tutti_text_to_uint("4294967296", &number));
}
