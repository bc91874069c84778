/* Where ranks take turns on one GPU, each launches a worker between its arrival and its gate.
 * That of the last rank does the large call for all, so nobody spins, and then opens the gates.
 *
 * It leaves alone a call on which the ranks disagree, or whose buffers are not all mapped. The
 * kernels behind the gates then run that as usual. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_WORKER_H
#define TUTTI_MC_CUDA_PROTOCOL_WORKER_H

#include "components/mc/cuda/protocol/collective.h"

namespace protocol
{

template <class Machine> class Worker
{
    using Move = Mover<Machine>;

public:
    PROTOCOL_FN Worker(const gpu_team_t &team, Shared &shared) : team(team), shared(shared) {}

    PROTOCOL_FN void run()
    {
        const uint64_t round = Machine::peek(&region(team.rank)->works);
        if (!round)
            return;
        Machine::fence(true);
        for (unsigned p = 0; p < team.size; p++)
            Move::copy_words(reinterpret_cast<uint64_t>(&shared.calls[p]),
                             reinterpret_cast<uint64_t>(&region(p)->call), sizeof(gpu_call_t));
        Machine::barrier();
        bool fits = true;
        for (unsigned k = Machine::thread(); k < team.size * team.size; k += Machine::THREADS)
            fits &= agree(k / team.size, k % team.size, round);
        fits = !Machine::any(!fits);
        for (unsigned p = 0; p < team.size && fits; p++) {
            describe(p);
            Machine::barrier();
            if (shared.calls[p].moves && !shared.calls[p].same)
                Move::copy_all(shared, team.size);
            else
                Move::run(shared, shared.calls[p]);
            Machine::barrier();
        }
        if (Machine::thread() == 0)
            finish(fits);
    }

private:
    PROTOCOL_FN gpu_region_t *region(unsigned rank) const
    {
        return reinterpret_cast<gpu_region_t *>(team.regions[rank]);
    }

    /* Whether rank p would accept the header of rank q. */
    PROTOCOL_FN bool agree(unsigned p, unsigned q, uint64_t round) const
    {
        const gpu_call_t &ours = shared.calls[p], &its = shared.calls[q];
        const uint64_t    sent = its.send[p].bytes, due = bytes_due(ours, q);
        return Machine::peek(&region(p)->call_round) == round && ours.mapped &&
               ours.signature[0] == its.signature[0] && ours.signature[1] == its.signature[1] &&
               ours.check == its.check && (p == q || (ours.room ? sent <= due : sent == due));
    }

    /* This block's part of what rank p sends to rank q, or receives from it, at our addresses. */
    PROTOCOL_FN uint64_t source(unsigned p, unsigned q, uint64_t bytes) const
    {
        const gpu_call_t &call  = shared.calls[p];
        const uint64_t    shift = call.peer_src[team.rank] - call.send[team.rank].address;
        return block_part<Machine>(call.send[q].address + shift, bytes).address;
    }
    PROTOCOL_FN uint64_t target(unsigned p, unsigned q, uint64_t bytes) const
    {
        const gpu_call_t &call  = shared.calls[p];
        const uint64_t    shift = call.peer_dst[team.rank] - call.recv[team.rank].address;
        return block_part<Machine>(call.recv[q].address + shift, bytes).address;
    }

    /* What rank p would do on the direct path, as the block's copies or its job. */
    PROTOCOL_FN void describe(unsigned p)
    {
        const gpu_call_t &call = shared.calls[p];
        Job              &job  = shared.job;
        if (Machine::thread() != 0)
            return;
        const uint64_t bytes = call.moves ? call.send[p].bytes : call.share;
        job.bytes            = block_part<Machine>(0, bytes).bytes;
        job.n_sources = job.n_targets = 0;
        for (unsigned q = 0; q < team.size; q++) {
            const uint64_t sent = call.send[q].bytes;
            Copy          &copy = shared.copies[q];
            copy = {target(q, p, sent), source(p, q, sent), block_part<Machine>(0, sent).bytes};
            copy.bytes = copy.to == copy.from ? 0 : copy.bytes;
            if (call.moves ? q == p : has(call.from, q)) {
                job.factors[job.n_sources]   = shared.calls[q].factor;
                job.sources[job.n_sources++] = source(q, p, bytes);
            }
            if (call.moves ? copy.bytes : q == p ? call.recv[p].bytes : has(call.to, q))
                job.targets[job.n_targets++] = target(q, p, bytes);
        }
    }

    PROTOCOL_FN void finish(bool served) const
    {
        gpu_region_t *ours = region(team.rank);
        Machine::fence(true);
        if (Machine::count(&ours->workers_done) + 1 < Machine::channels())
            return;
        Machine::poke(&ours->workers_done, 0);
        Machine::poke(&ours->works, 0);
        for (unsigned p = 0; p < team.size; p++)
            Machine::poke(&region(p)->served, served);
        Machine::fence(false);
        open_gates<Machine>(team);
    }

    const gpu_team_t &team;
    Shared           &shared;
};

/* Both are one kernel, since each kernel has its own copy of all reductions. */
template <class Machine> PROTOCOL_FN void run_collective(const gpu_call_t &call, Shared &shared)
{
    if (call.phase == GPU_WORK)
        Worker<Machine>(call.team, shared).run();
    else
        Collective<Machine>(call, shared).run();
}

} // namespace protocol

#endif
