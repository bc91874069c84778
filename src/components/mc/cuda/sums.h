/* The arithmetic of every GPU kernel, on chunks of 16 bytes. */
#ifndef TUTTI_MC_CUDA_SUMS_H
#define TUTTI_MC_CUDA_SUMS_H

#include "components/mc/cuda/protocol/rows.h"

/* One accumulator for each element of a chunk. */
template <class Row> struct Sums {
    static constexpr unsigned LANES        = sizeof(uint4) / Row::BYTES;
    typename Row::Value       lanes[LANES] = {};

    __device__ __forceinline__ void fold(uint4 input, bool first)
    {
#pragma unroll
        for (unsigned lane = 0; lane < LANES; lane++) {
            const auto x = Row::load(reinterpret_cast<char *>(&input) + lane * Row::BYTES);
            lanes[lane]  = first ? x : Row::fold(lanes[lane], x);
        }
    }

    __device__ __forceinline__ void join_after(const Sums &left)
    {
#pragma unroll
        for (unsigned lane = 0; lane < LANES; lane++)
            lanes[lane] = Row::fold(left.lanes[lane], lanes[lane]);
    }

    __device__ __forceinline__ uint4 finish(uint32_t divisor)
    {
        if (divisor > 1)
#pragma unroll
            for (unsigned lane = 0; lane < LANES; lane++)
                lanes[lane] = Row::divide(lanes[lane], divisor);
        uint4 result;
#pragma unroll
        for (unsigned lane = 0; lane < LANES; lane++)
            Row::store(reinterpret_cast<char *>(&result) + lane * Row::BYTES, lanes[lane]);
        return result;
    }
};

/* `word` starts with the factor, as for a tutti_scale_fn. */
template <class Product> __device__ __forceinline__ uint4 scaled(uint4 x, uint64_t word)
{
    typename Product::Value factor;
    memcpy(&factor, &word, sizeof(factor));
    Sums<Product> products;
    products.fold(x, true);
#pragma unroll
    for (auto &lane : products.lanes)
        lane = Product::fold(lane, factor);
    return products.finish(1);
}

#endif
