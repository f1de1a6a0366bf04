// The sum of the peers' parts of a gradient message, shared by the CPU and CUDA kernels. adam.h describes tiles.
#pragma once

#include "adam.h"

namespace fda {

template <Dtype kDtype, class Tile>
FDA_INLINE void add_parts(const Tile& tile, const SumArgs& args, float* total) {
  const int64_t part_bytes = args.numel() * (kDtype == kFloat32 ? 4 : 2);
  const char* parts = static_cast<const char*>(args.parts);
  const int count = int(args.count), first = int(args.first);
  load(tile, parts + first * part_bytes, kDtype, total);
#ifdef __CUDACC__
#pragma unroll 4  // so that several loads are in flight
#endif
  for (int part = first + 1; part < first + count; ++part) {
    float values[Tile::kCapacity];
    load(tile, parts + (part < count ? part : part - count) * part_bytes, kDtype, values);
    for (int i = 0; i < tile.size(); ++i) total[i] += values[i];
  }
}

template <class Tile>
FDA_INLINE void sum_tile(const Tile& tile, const SumArgs& args) {
  float total[Tile::kCapacity];
  if (args.dtype == kFloat32) {
    add_parts<kFloat32>(tile, args, total);
  } else if (args.dtype == kBfloat16) {
    add_parts<kBfloat16>(tile, args, total);
  } else {
    add_parts<kFloat16>(tile, args, total);
  }
  store(tile, args.out, args.out_dtype == kFloat32 ? kFloat32 : kBfloat16, total);
}

}  // namespace fda
