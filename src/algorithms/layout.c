/* Sorts a team's ranks by machine. */
#include "algorithms/layout.h"

#include <stdlib.h>
#include <sys/param.h>

ucc_status_t tutti_layout_init(tutti_layout_t *layout, const uint32_t *machine_of, uint32_t size)
{
    static uint64_t layouts;
    uint32_t       *tables = calloc(6 * (size_t)size + 1, sizeof(*tables));
    if (!tables)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the layout of %u ranks", size);
    *layout = (tutti_layout_t){.spread      = {.consecutive = true, .least = size},
                               .id          = __atomic_add_fetch(&layouts, 1, __ATOMIC_RELAXED),
                               .size        = size,
                               .machine_of  = tables,
                               .place_of    = tables + size,
                               .rank_at     = tables + 2 * (size_t)size,
                               .ranks_on    = tables + 3 * (size_t)size,
                               .leaders     = tables + 4 * (size_t)size,
                               .first_place = tables + 5 * (size_t)size};

    for (uint32_t rank = 0; rank < size; rank++) {
        const uint32_t machine   = machine_of[rank];
        layout->machine_of[rank] = machine;
        layout->place_of[rank]   = layout->ranks_on[machine]++;
        layout->spread.most      = MAX(layout->spread.most, layout->ranks_on[machine]);
        if (machine == layout->spread.machines)
            layout->leaders[layout->spread.machines++] = rank;
    }
    for (uint32_t machine = 0; machine < layout->spread.machines; machine++) {
        layout->first_place[machine + 1] = layout->first_place[machine] + layout->ranks_on[machine];
        layout->spread.least             = MIN(layout->spread.least, layout->ranks_on[machine]);
    }
    for (uint32_t rank = 0; rank < size; rank++) {
        layout->place_of[rank] += layout->first_place[machine_of[rank]];
        layout->rank_at[layout->place_of[rank]] = rank;
        layout->spread.consecutive &= layout->place_of[rank] == rank;
    }
    return UCC_OK;
}

ucc_status_t tutti_layout_init_subset(tutti_layout_t *layout, const tutti_layout_t *whole,
                                      uint32_t first, int32_t stride, uint32_t size)
{
    uint32_t *machine_of = calloc((size_t)size + whole->spread.machines, sizeof(*machine_of));
    if (!machine_of)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for the layout of %u ranks", size);
    uint32_t *numbers  = machine_of + size; /* For each machine of `whole`: ours, plus 1. */
    uint32_t  machines = 0;
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t *number = &numbers[whole->machine_of[first + rank * (uint32_t)stride]];
        if (!*number)
            *number = ++machines;
        machine_of[rank] = *number - 1;
    }
    const ucc_status_t status = tutti_layout_init(layout, machine_of, size);
    free(machine_of);
    return status;
}

void tutti_layout_free(tutti_layout_t *layout)
{
    free(layout->machine_of);
}
