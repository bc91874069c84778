/* One rank's view of its job, and the out-of-band allgather through the board. */
#include "job.h"
#include "random.h"
#include "sandbox.h"
#include "threads.h"

#include <ucc/api/tutti_ext.h>

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <mutex>
#include <thread>

/* The members of an allgather. Each appends its part to its own journal, under a key that all of
 * them derive alike, so allgathers of overlapping groups may run in any order. */
struct Group {
    Board              *board;
    unsigned            self;
    Members             members;
    uint64_t            next_key;
    std::vector<size_t> read_from; /* In each member's journal. */
};

namespace
{

struct Entry {
    uint64_t key;
    size_t   bytes;
};

struct Gathering {
    Group              *group;
    Entry               entry;
    char               *all;
    size_t              done;
    std::vector<size_t> read_from;
};

/* An allgather cannot be cancelled, so one that the library gives up on stays the client's, with
 * its buffer. This keeps the leak check from counting it. */
auto *const open_gatherings = new std::set<void *>;

/* For ranks that are threads: ThreadSanitizer sees a lock, but not this file's atomics. */
std::mutex journals;

ucc_status_t oob_post(void *mine, void *all, size_t bytes, void *info, void **request)
{
    const std::lock_guard<std::mutex> lock(journals);
    auto                             *group = static_cast<Group *>(info);
    Seat                             &seat  = group->board->seats[group->self];
    const Entry                       entry = {group->next_key++, bytes};
    const size_t                      at    = seat.journal_bytes;

    if (at + sizeof(entry) + bytes > sizeof(seat.journal)) {
        ADD_FAILURE() << "the out-of-band journal is full";
        return UCC_ERR_NO_MEMORY;
    }
    memcpy(seat.journal + at, &entry, sizeof(entry));
    memcpy(seat.journal + at + sizeof(entry), mine, bytes);
    seat.journal_bytes = at + sizeof(entry) + bytes;
    *request           = new Gathering{group, entry, static_cast<char *>(all), 0, group->read_from};
    open_gatherings->insert(*request);
    return UCC_OK;
}

ucc_status_t oob_test(void *request)
{
    const std::lock_guard<std::mutex> lock(journals);
    Gathering                        &gathering = *static_cast<Gathering *>(request);
    Group                            &group     = *gathering.group;

    while (gathering.done < group.members.size()) {
        const Seat &seat = group.board->seats[group.members[gathering.done]];
        size_t     &at   = gathering.read_from[gathering.done];
        Entry       entry{};

        if (at == seat.journal_bytes)
            return UCC_INPROGRESS;
        memcpy(&entry, seat.journal + at, sizeof(entry));
        at += sizeof(entry) + entry.bytes;
        if (entry.key != gathering.entry.key)
            continue;
        if (entry.bytes != gathering.entry.bytes) {
            ADD_FAILURE() << "ranks gave an allgather " << entry.bytes << " and "
                          << gathering.entry.bytes << " bytes";
            return UCC_ERR_INVALID_PARAM;
        }
        memcpy(gathering.all + gathering.done * entry.bytes, seat.journal + at - entry.bytes,
               entry.bytes);
        group.read_from[gathering.done++] = at;
    }
    return UCC_OK;
}

ucc_status_t oob_free(void *request)
{
    const std::lock_guard<std::mutex> lock(journals);

    open_gatherings->erase(request);
    delete static_cast<Gathering *>(request);
    return UCC_OK;
}

unsigned place_in(const Members &members, unsigned rank)
{
    return std::find(members.begin(), members.end(), rank) - members.begin();
}

/* Yields the core between two polls. Between machines, a long wait sleeps instead: it is sitting
 * out an outage, and other tests can have the core meanwhile. */
class Pause
{
public:
    explicit Pause(const Network *network) : sleep_from(network ? now() + 0.1 : 0) {}

    void operator()() const
    {
        if (sleep_from != 0 && now() > sleep_from)
            usleep(1000);
        else
            sched_yield();
    }

private:
    const double sleep_from;
};

void must(ucc_status_t status, const char *what)
{
    ASSERT_OK(status) << what;
}

} // namespace

double now()
{
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

void in_threads(unsigned count, const std::function<void(unsigned)> &body)
{
    std::vector<std::thread> threads;
    for (unsigned i = 0; i < count; i++)
        threads.emplace_back(body, i);
    for (std::thread &thread : threads)
        thread.join();
}

Rank::Rank(unsigned id, unsigned size, uint64_t seed, ucc_thread_mode_t thread_mode, Board &board,
           const Network *network)
    : id(id), size(size), seed(seed), thread_mode(thread_mode), board(board), network(network),
      own_oob(oob(everyone()))
{
    board.seats[id].pid = getpid();
}

Rank::~Rank()
{
    for (Group *made : groups)
        delete made;
}

ucc_status_t Rank::open_lib()
{
    ucc_lib_params_t params{};
    ucc_lib_config_h settings = nullptr;
    ucc_status_t     status   = ucc_lib_config_read(nullptr, nullptr, &settings);

    if (status != UCC_OK)
        return status;
    params.mask        = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = thread_mode;
    if ((status = ucc_init(&params, settings, &lib)) != UCC_OK)
        lib = nullptr;
    ucc_lib_config_release(settings);
    return status;
}

ucc_status_t Rank::read_config()
{
    ucc_status_t status = lib ? UCC_OK : open_lib();

    if (status == UCC_OK && (status = ucc_context_config_read(lib, nullptr, &config)) != UCC_OK)
        config = nullptr;
    return status;
}

ucc_status_t Rank::open_context(bool with_oob)
{
    ucc_context_params_t params{};
    ucc_status_t         status = config ? UCC_OK : read_config();

    if (status != UCC_OK)
        return status;
    if (with_oob) {
        params.mask = UCC_CONTEXT_PARAM_FIELD_OOB;
        params.oob  = oob(everyone());
    }
    if ((status = ucc_context_create(lib, &params, config, &context)) != UCC_OK)
        context = nullptr;
    ucc_context_config_release(std::exchange(config, nullptr));
    return context && with_progress_thread() ? tutti_context_start_thread(context) : status;
}

ucc_status_t Rank::try_open(bool with_oob)
{
    if (world.handle)
        return UCC_OK;
    const ucc_team_params_t params = with_oob ? by_map(everyone()) : by_oob(everyone());
    const ucc_status_t      status = context ? UCC_OK : open_context(with_oob);
    return status == UCC_OK ? try_team(params, &world) : status;
}

void Rank::open()
{
    doing("making the context and the world team");
    must(try_open(), "cannot open");
    doing("");
}

void Rank::close()
{
    doing("closing");
    while (!teams.empty()) {
        Team team = {teams.back()};
        must(destroy_team(team), "cannot destroy a team");
    }
    if (config)
        ucc_context_config_release(std::exchange(config, nullptr));
    if (context)
        must(ucc_context_destroy(context), "cannot destroy the context");
    if (lib)
        must(ucc_finalize(lib), "cannot finalize the library");
    world   = {};
    context = nullptr;
    lib     = nullptr;
    doing("");
}

Members Rank::everyone() const
{
    Members members(size);
    for (unsigned i = 0; i < size; i++)
        members[i] = i;
    return members;
}

Group &Rank::group(const Members &members)
{
    uint64_t key = 0;
    for (const unsigned member : members)
        key = mix(key, member);
    for (const Group *earlier : groups)
        key += earlier->members == members ? UINT64_C(1) << 32 : 0;
    groups.push_back(new Group{&board, id, members, key, std::vector<size_t>(members.size())});
    return *groups.back();
}

ucc_oob_coll_t Rank::oob(const Members &members)
{
    return {oob_post,
            oob_test,
            oob_free,
            &group(members),
            static_cast<uint32_t>(members.size()),
            place_in(members, id)};
}

ucc_team_params_t Rank::by_oob(const Members &members)
{
    ucc_team_params_t params{};
    params.mask =
        UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB;
    params.ep       = place_in(members, id);
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.oob      = oob(members);
    return params;
}

ucc_team_params_t Rank::by_map(const Members &members)
{
    const auto known = std::find_if(groups.begin(), groups.end(),
                                    [&](const Group *made) { return made->members == members; });
    Members   &kept  = (known != groups.end() ? **known : group(members)).members;

    ucc_team_params_t params{};
    params.mask =
        UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_EP_MAP;
    params.ep            = place_in(members, id);
    params.ep_range      = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.ep_map.type   = UCC_EP_MAP_ARRAY;
    params.ep_map.ep_num = kept.size();
    params.ep_map.array  = {kept.data(), sizeof(kept[0])};
    return params;
}

ucc_status_t Rank::post_team(const ucc_team_params_t &params, Team *team)
{
    const ucc_status_t status = ucc_team_create_post(&context, 1, &params, &team->handle);
    if (status == UCC_OK)
        teams.push_back(team->handle);
    else
        team->handle = nullptr;
    return status;
}

ucc_status_t Rank::wait_team(Team *team)
{
    ucc_team_attr_t attr{};
    ucc_status_t    status = UCC_OK;

    for (Pause pause(network); (status = ucc_team_create_test(team->handle)) == UCC_INPROGRESS;
         pause())
        ucc_context_progress(context);
    attr.mask = UCC_TEAM_ATTR_FIELD_EP | UCC_TEAM_ATTR_FIELD_EPS | UCC_TEAM_ATTR_FIELD_SIZE;
    if (status != UCC_OK || (status = ucc_team_get_attr(team->handle, &attr)) != UCC_OK)
        return status;
    team->rank = std::find(attr.eps, attr.eps + attr.size, attr.ep) - attr.eps;
    team->size = attr.size;
    return UCC_OK;
}

ucc_status_t Rank::try_team(const ucc_team_params_t &params, Team *team)
{
    const ucc_status_t status = post_team(params, team);
    return status == UCC_OK ? wait_team(team) : status;
}

Team Rank::make_team(const ucc_team_params_t &params)
{
    Team team;
    must(try_team(params, &team), "cannot make a team");
    return team;
}

ucc_status_t Rank::destroy_team(Team &team)
{
    ucc_status_t status = UCC_OK;

    while ((status = ucc_team_destroy(team.handle)) == UCC_INPROGRESS)
        sched_yield();
    if (status == UCC_OK) {
        teams.erase(std::remove(teams.begin(), teams.end(), team.handle), teams.end());
        team = {};
    }
    return status;
}

void Rank::poll() const
{
    if (context)
        ucc_context_progress(context);
    sched_yield();
}

void Rank::poll_for(double seconds) const
{
    for (const double end = now() + seconds; now() < end; usleep(200))
        poll();
}

ucc_status_t Rank::wait(ucc_coll_req_h request) const
{
    const bool polls = !with_progress_thread();
    for (Pause pause(network); ucc_collective_test(request) == UCC_INPROGRESS;) {
        polls ? static_cast<void>(ucc_context_progress(context)) : static_cast<void>(usleep(50));
        if (ucc_collective_test(request) == UCC_INPROGRESS)
            pause();
    }
    /* It returns at once. ThreadSanitizer sees its acquire, but not those of this file. */
    return tutti_request_wait(request, 0);
}

ucc_status_t Rank::call(const Team &team, ucc_coll_args_t args) const
{
    ucc_coll_req_h request = nullptr;
    ucc_status_t   status  = ucc_collective_init(&args, &request, team.handle);

    if (status != UCC_OK)
        return status;
    if ((status = ucc_collective_post(request)) == UCC_OK)
        status = wait(request);
    must(ucc_collective_finalize(request), "cannot finalize a request");
    return status;
}

void Rank::meet(bool progress)
{
    const uint64_t meeting = ++board.seats[id].meetings;
    Pause          pause(network);

    for (unsigned rank = 0; rank < size; rank++)
        while (board.seats[rank].meetings < meeting && !gone(rank)) {
            if (progress && context)
                ucc_context_progress(context);
            progress ? pause() : static_cast<void>(usleep(100));
        }
}

std::vector<uint64_t> Rank::gather(uint64_t value)
{
    std::vector<uint64_t> all(size);
    void                 *request = nullptr;

    must(oob_post(&value, all.data(), sizeof(value), own_oob.coll_info, &request), "cannot gather");
    while (oob_test(request) == UCC_INPROGRESS)
        poll();
    oob_free(request);
    return all;
}

pid_t Rank::pid(unsigned rank) const
{
    while (!board.seats[rank].pid)
        sched_yield();
    return board.seats[rank].pid;
}

std::string Rank::said() const
{
    fflush(stdout); /* UCX logs there. */
    size_t     &taken = board.seats[id].log_taken;
    std::string text  = read_from(STDERR_FILENO, taken);

    taken += text.size();
    return text;
}

void Rank::doing(const std::string &what) const
{
    snprintf(board.seats[id].doing, sizeof(Seat::doing), "%s", what.c_str());
}

void Rank::vanish() const
{
    board.seats[id].finished = true;
    _exit(0);
}
