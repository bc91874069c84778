/* Sends and receives need only their two ranks, so they have FIFOs with credits. One thread tends
 * each FIFO, and all copy what those find ready. */
#ifndef TUTTI_MC_CUDA_PROTOCOL_TRANSFERS_H
#define TUTTI_MC_CUDA_PROTOCOL_TRANSFERS_H

#include "components/mc/cuda/protocol/channel.h"

namespace protocol
{

template <class Machine> class Transfers : Channel<Machine>
{
    using Base = Channel<Machine>;
    using Base::at, Base::lost, Base::shared, Base::sound, Base::team;

public:
    PROTOCOL_FN Transfers(const gpu_transfers_t &all, Shared &shared)
        : Base(all.team, all.timeout, shared), all(all)
    {
    }

    PROTOCOL_FN void run()
    {
        Base::open();
        for_fifos([&](unsigned f, Copy &) {
            shared.fifos[f]        = {};
            shared.fifos[f].pieces = Machine::peek(counter(f));
            shared.fifos[f].freed  = Machine::peek(&at(team.rank)->freed[peer_of(f)]);
        });
        const bool opened = sound();
        bool       well   = opened;
        for (bool open = well; open;) {
            open = false;
            for_fifos([&](unsigned f, Copy &copy) { open |= begin_piece(f, copy); });
            if (!(well = sound()))
                break;
            Mover<Machine>::copy_all(shared, all.n_used);
            open = Machine::any(open);
            for_fifos([&](unsigned f, Copy &) { end_piece(f); });
        }
        Base::close(well, shared.state, opened && all.large);
    }

private:
    /* Each has a warp, so that none waits for another's loads. */
    template <class Each> PROTOCOL_FN void for_fifos(Each each) const
    {
        if (Machine::thread() % Machine::WARP == 0)
            for (unsigned k = Machine::thread() / Machine::WARP; k < all.n_used;
                 k += Machine::THREADS / Machine::WARP)
                each(all.used[k], shared.copies[k]);
    }

    static PROTOCOL_FN bool     sends(unsigned f) { return f < GPU_MAX_RANKS; }
    static PROTOCOL_FN unsigned peer_of(unsigned f) { return f % GPU_MAX_RANKS; }

    PROTOCOL_FN uint64_t *counter(unsigned f) const
    {
        return (sends(f) ? at(team.rank)->sent : at(team.rank)->taken) + peer_of(f);
    }

    static PROTOCOL_FN gpu_range_t part(const gpu_transfer_t &transfer, uint64_t address)
    {
        const uint64_t each = uint64_t(transfer.grains) * GPU_GRAIN;
        return cut({address, transfer.range.bytes}, Machine::channel() * each, each);
    }

    PROTOCOL_FN uint64_t place(unsigned owner, unsigned writer, uint64_t piece) const
    {
        return Base::place(GPU_REGION_BYTES - GPU_FIFO_AREA, team.fifo_bytes, owner, writer, piece);
    }

    PROTOCOL_FN bool begin_send(unsigned peer, const gpu_transfer_t &transfer, Copy &copy)
    {
        Fifo             &fifo = shared.fifos[peer];
        const gpu_range_t ours = part(transfer, transfer.range.address);
        const unsigned    room = fifo.lent ? 1 : 2;
        if (peer == team.rank) {
            copy      = {part(transfer, transfer.peer_address).address, ours.address, ours.bytes};
            fifo.done = ours.bytes;
            return true;
        }
        if (fifo.pieces - fifo.freed >= room &&
            fifo.pieces - (fifo.freed = Machine::peek(&at(team.rank)->freed[peer])) >= room)
            return false;
        const gpu_range_t piece = cut(ours, fifo.done, transfer.peer_address ? 0 : team.fifo_bytes);
        copy                    = {place(peer, team.rank, fifo.pieces), piece.address, piece.bytes};
        fifo.done               = transfer.peer_address ? ours.bytes : fifo.done + piece.bytes;
        return true;
    }

    PROTOCOL_FN bool begin_receive(unsigned peer, const gpu_transfer_t &transfer, Copy &copy)
    {
        Fifo    &fifo = shared.fifos[GPU_MAX_RANKS + peer];
        uint64_t note[GPU_NOTE_WORDS];
        if (!Base::template try_get<GPU_NOTE_WORDS>(at(team.rank)->notes[peer][fifo.pieces % 2],
                                                    note, fifo.pieces))
            return false;
        Machine::fence(team.one_gpu);
        const uint64_t bytes = note[GPU_NOTE_BYTES], address = note[GPU_NOTE_ADDRESS];
        if (bytes != transfer.range.bytes || note[GPU_NOTE_TAG] != transfer.tag) {
            lost = true;
            Base::report(team, {TUTTI_STREAM_COUNTS,
                                0,
                                peer,
                                {transfer.tag, transfer.range.bytes},
                                {note[GPU_NOTE_TAG], bytes}});
        }
        const gpu_range_t piece = cut(part(transfer, transfer.range.address), fifo.done,
                                      address ? bytes : team.fifo_bytes);
        copy                    = {piece.address,
                address ? part(transfer, address).address : place(team.rank, peer, fifo.pieces),
                                   piece.bytes};
        fifo.done += piece.bytes;
        return true;
    }

    /* Returns whether the FIFO has work after this piece. Channel 0 takes even an empty send. */
    PROTOCOL_FN bool begin_piece(unsigned f, Copy &copy)
    {
        Fifo &fifo = shared.fifos[f];
        copy       = {};
        while (Machine::channel() && fifo.index < all.counts[f] &&
               !part(all.fifos[f][fifo.index], 0).bytes)
            fifo.index++;
        if (fifo.index == all.counts[f])
            return false;
        const gpu_transfer_t &transfer = all.fifos[f][fifo.index];
        fifo.moving =
            sends(f) ? begin_send(f, transfer, copy) : begin_receive(peer_of(f), transfer, copy);
        if (!fifo.moving) {
            Base::keep_waiting(fifo.spin, peer_of(f));
            return true;
        }
        fifo.spin = {};
        fifo.last = fifo.done == part(transfer, 0).bytes &&
                    (fifo.lent || !transfer.peer_address || f == team.rank);
        return !fifo.last || fifo.index + 1 < all.counts[f];
    }

    /* A receiver needs no fence: it has stored what it loaded. */
    PROTOCOL_FN void end_piece(unsigned f)
    {
        Fifo          &fifo = shared.fifos[f];
        const unsigned peer = peer_of(f);
        if (!fifo.moving)
            return;
        const gpu_transfer_t &transfer = all.fifos[f][fifo.index];
        if (!sends(f)) {
            Machine::poke(&at(peer)->freed[team.rank], ++fifo.pieces);
        } else if (peer != team.rank && !fifo.lent) {
            gpu_packet_t *note = at(peer)->notes[team.rank][fifo.pieces % 2];
            Machine::fence(team.one_gpu);
            Base::put(note + GPU_NOTE_BYTES, transfer.range.bytes, fifo.pieces);
            Base::put(note + GPU_NOTE_TAG, transfer.tag, fifo.pieces);
            Base::put(note + GPU_NOTE_ADDRESS, transfer.peer_address, fifo.pieces++);
        }
        Machine::poke(counter(f), fifo.pieces);
        fifo.moving = false;
        fifo.lent   = !fifo.last && transfer.peer_address;
        fifo.done   = fifo.last ? 0 : fifo.done;
        fifo.index += fifo.last;
    }

    const gpu_transfers_t &all;
};

} // namespace protocol

#endif
