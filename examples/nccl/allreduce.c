/* An NCCL program in which one thread drives four ranks, all on the first GPU. Without a GPU it
 * takes host memory. NCCL itself needs GPU memory. */
#include <nccl.h>

#include <stdio.h>
#include <stdlib.h>

#define RANKS 4

static void check(ncclResult_t result)
{
    if (result != ncclSuccess) {
        fprintf(stderr, "allreduce: %s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    const int  devices[RANKS] = {0};
    ncclComm_t comms[RANKS];
    int        on_host[RANKS], *numbers;

    if (cudaMallocManaged((void **)&numbers, sizeof(on_host), cudaMemAttachGlobal) != cudaSuccess)
        numbers = on_host;
    for (int rank = 0; rank < RANKS; rank++)
        numbers[rank] = rank + 1;
    check(ncclCommInitAll(comms, RANKS, devices));

    check(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++)
        check(ncclAllReduce(&numbers[rank], &numbers[rank], 1, ncclInt, ncclSum, comms[rank], 0));
    check(ncclGroupEnd());
    cudaStreamSynchronize(0);

    for (int rank = 0; rank < RANKS; rank++) {
        printf("rank %d: the sum is %d\n", rank, numbers[rank]);
        check(ncclCommDestroy(comms[rank]));
    }
    return EXIT_SUCCESS;
}
