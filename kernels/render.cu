// The fused kernel: crop, resize, blur, colour, noise and normalisation, for any number of clips.
// launch.py describes the arguments. The grid is (tiles of a frame, frames, jobs).
//
// A block makes one tile of ROWS x COLUMNS pixels, counted along the source's axes. For each
// plane it applies the vertical taps to a chunk of source columns, reading whole words side by
// side, and then the horizontal taps from shared memory. Each thread stores four adjacent values.
//
// No header is included, so that NVRTC needs no CUDA toolkit.

constexpr int THREADS = 256, ROWS = 16, COLUMNS = 128;  // cuda.py sizes the grid by these
constexpr int CHUNK = 512;                              // source bytes of a row held at once
constexpr int OWN_ROWS = ROWS * COLUMNS / THREADS;      // rows of its column that a thread sums
constexpr int PITCH = COLUMNS + 4;  // keeps rows aligned, and staggers them over the banks
constexpr int PROBE = 16;
enum { FLOAT32, FLOAT16, BFLOAT16, UINT8 };

static_assert(PROBE * PROBE == THREADS, "each thread reads one point of the probe");
static_assert(3 * ROWS * PITCH <= ROWS * CHUNK, "the finished tile reuses the chunk's memory");

typedef long long int64;

struct Taps {
  int starts, weights, count;
};

struct Job {
  int64 out, out_strides[4], noise;
  int noise_height, noise_width, height, width, dtype, first_frame, frame_count, transposed, step;
  int row_bytes[2];
  Taps row_taps[2], column_taps[2];
  float colour[3][4], from_mean[3][3], noise_weight, scale[3], bias[3];
};

struct Frame {
  int64 plane[3], stride[3];
};

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

template <typename T>
__device__ __forceinline__ T read(int64 address) {
  return __ldg(reinterpret_cast<const T*>(address));
}

__device__ __forceinline__ unsigned short to_float16(float value) {
#ifdef __CUDA_ARCH__
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return host_float16(value);
#endif
}

__device__ __forceinline__ unsigned short to_bfloat16(float value) {
  const unsigned bits = __float_as_uint(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// Byte `i` of a word, placed in the mantissa of 2^23: conversion instructions run at a lower rate.
__device__ __forceinline__ float byte_of(unsigned word, int i) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i)) - 8388608.0f;
}

template <typename T>
__device__ __forceinline__ void store(int64 out, int64 place, Four<T> values, int count) {
  T* target = reinterpret_cast<T*>(out) + place;
  if (count >= 4 && reinterpret_cast<int64>(target) % sizeof(values) == 0) {
    *reinterpret_cast<Four<T>*>(target) = values;
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (i < count) target[i] = values.at[i];
  }
}

// Stores the first `count` of four values, from element `place` of the output on.
__device__ __forceinline__ void store_as(const Job& job, int64 place, const float* values,
                                         int count) {
  Four<float> words;
  Four<unsigned short> halves;
  Four<unsigned char> bytes;
  if (job.dtype == FLOAT32) {
#pragma unroll
    for (int i = 0; i < 4; i++) words.at[i] = values[i];
    store(job.out, place, words, count);
  } else if (job.dtype == UINT8) {
#pragma unroll
    for (int i = 0; i < 4; i++) bytes.at[i] = static_cast<int>(values[i] + 0.5f);
    store(job.out, place, bytes, count);
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++)
      halves.at[i] = job.dtype == FLOAT16 ? to_float16(values[i]) : to_bfloat16(values[i]);
    store(job.out, place, halves, count);
  }
}

// The vertical taps of four adjacent bytes, of which `available` may be read.
__device__ __forceinline__ Four<float> sum_rows(int64 at, int64 stride, const float* weights,
                                                int taps, int available) {
  Four<float> sums = {};
  const bool whole = available >= 4 && ((at | stride) & 3) == 0;
  for (int k = 0; k < taps; k++, at += stride) {
    unsigned word = 0;
    if (whole) {
      word = read<unsigned>(at);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (i < available) word |= static_cast<unsigned>(read<unsigned char>(at + i)) << 8 * i;
    }
    const float weight = weights[k];
#pragma unroll
    for (int i = 0; i < 4; i++) sums.at[i] += weight * byte_of(word, i);
  }
  return sums;
}

// Adds this thread's point of the clip to `totals`. Integers make the sum the same in any order.
__device__ __forceinline__ void probe(const Job& job, const Frame* frames, const int* starts,
                                      int rows, int columns, int* totals) {
  const int i = threadIdx.x / PROBE, j = threadIdx.x % PROBE;
  const Frame& frame = frames[job.first_frame + (i + 5 * j) % PROBE * job.frame_count / PROBE];
#pragma unroll
  for (int plane = 0; plane < 3; plane++) {
    if (!(job.from_mean[0][plane] || job.from_mean[1][plane] || job.from_mean[2][plane])) continue;
    const Taps down = job.row_taps[plane > 0], across = job.column_taps[plane > 0];
    const int y = starts[down.starts + (2 * i + 1) * rows / (2 * PROBE)] + down.count / 2;
    const int x = starts[across.starts + (2 * j + 1) * columns / (2 * PROBE)] + across.count / 2;
    const int64 at = frame.plane[plane] + y * frame.stride[plane] + x * job.step;
    atomicAdd(totals + plane, static_cast<int>(read<unsigned char>(at)));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    render(const Job* __restrict__ jobs, const Frame* __restrict__ frames,
           const int* __restrict__ starts, const float* __restrict__ weights) {
  __shared__ Job job;
  __shared__ int totals[3];
  __shared__ Four<float> memory[ROWS * CHUNK / 4];
  float* const held = memory[0].at;

  const int thread = threadIdx.x, time = blockIdx.y;
  if (thread < static_cast<int>(sizeof(Job) / 4))
    reinterpret_cast<int*>(&job)[thread] = reinterpret_cast<const int*>(jobs + blockIdx.z)[thread];
  if (thread < 3) totals[thread] = 0;
  __syncthreads();

  const int rows = job.transposed ? job.width : job.height;
  const int columns = job.transposed ? job.height : job.width;
  const int tiles_across = (columns + COLUMNS - 1) / COLUMNS;
  const int top = blockIdx.x / tiles_across * ROWS, left = blockIdx.x % tiles_across * COLUMNS;
  if (top >= rows || time >= job.frame_count) return;  // the grid fits the largest job
  const int tile_rows = min(ROWS, rows - top), tile_columns = min(COLUMNS, columns - left);
  probe(job, frames, starts, rows, columns, totals);

  const Frame& frame = frames[job.first_frame + time];
  const int column = thread % COLUMNS, own_top = thread / COLUMNS * OWN_ROWS, step = job.step;
  float sums[3][OWN_ROWS] = {};
#pragma unroll
  for (int pass = 0; pass < 3; pass++) {
    if (pass > 0 && step > 1) break;  // one pass serves all of packed RGB
    const Taps down = job.row_taps[pass > 0], across = job.column_taps[pass > 0];
    const int* firsts = starts + across.starts + left;
    const int begin = min(firsts[0], firsts[tile_columns - 1]) * step & ~3;
    const int end = (max(firsts[0], firsts[tile_columns - 1]) + across.count) * step;
    const int own = min(column, tile_columns - 1);
    const float* own_weights = weights + across.weights + (left + own) * across.count;

    for (int chunk = begin; chunk < end; chunk += CHUNK) {
      const int length = min(CHUNK, end - chunk), words = (length + 3) / 4;
      for (int item = thread; item < tile_rows * words; item += THREADS) {
        const int row = item / words, word = item % words, x = chunk + 4 * word;
        const int64 at = frame.plane[pass] + starts[down.starts + top + row] * frame.stride[pass];
        memory[row * (CHUNK / 4) + word] =
            sum_rows(at + x, frame.stride[pass], weights + down.weights + (top + row) * down.count,
                     down.count, job.row_bytes[pass > 0] - x);
      }
      __syncthreads();
#pragma unroll
      for (int plane = pass; plane < 3; plane++) {
        if (plane > pass && step == 1) break;
        const int first = firsts[own] * step + plane - pass - chunk;
        int k = first < 0 ? (step - 1 - first) / step : 0;
        for (int x = first + k * step; k < across.count && x < length; k++, x += step) {
          const float weight = own_weights[k];
#pragma unroll
          for (int i = 0; i < OWN_ROWS; i++)
            sums[plane][i] += weight * held[(own_top + i) * CHUNK + x];
        }
      }
      __syncthreads();
    }
  }

#pragma unroll
  for (int plane = 0; plane < 3; plane++)
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
      held[(plane * ROWS + own_top + i) * PITCH + column] = sums[plane][i];
  __syncthreads();

  float offset[3];
#pragma unroll
  for (int channel = 0; channel < 3; channel++) {
    offset[channel] = job.colour[channel][3];
#pragma unroll
    for (int plane = 0; plane < 3; plane++)
      offset[channel] += job.from_mean[channel][plane] * totals[plane] * (1.0f / THREADS);
  }

  // From here on, x and y are the output's own.
  const bool turned = job.transposed;
  const int height = turned ? tile_columns : tile_rows, width = turned ? tile_rows : tile_columns;
  const int groups = (width + 3) / 4;
  for (int item = thread; item < height * groups; item += THREADS) {
    const int tile_y = item / groups, tile_x = item % groups * 4, count = min(4, width - tile_x);
    const int y = (turned ? left : top) + tile_y, x = (turned ? top : left) + tile_x;

    Four<float> source[3];
#pragma unroll
    for (int plane = 0; plane < 3; plane++) {
      if (turned) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          source[plane].at[i] = held[(plane * ROWS + tile_x + i) * PITCH + tile_y];
      } else {
        source[plane] = memory[((plane * ROWS + tile_y) * PITCH + tile_x) / 4];
      }
    }

    float planar[3][4], packed[12];
    const int noise_y = job.noise ? y % job.noise_height : 0;
    int noise_x = job.noise ? x % job.noise_width : 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (int channel = 0; channel < 3; channel++) {
        float value = offset[channel];
#pragma unroll
        for (int plane = 0; plane < 3; plane++)
          value += job.colour[channel][plane] * source[plane].at[i];
        value = fminf(fmaxf(value, 0.0f), 255.0f);
        if (job.noise) {
          const int place = (channel * job.noise_height + noise_y) * job.noise_width + noise_x;
          value += job.noise_weight * (read<float>(job.noise + 4 * place) - value);
        }
        planar[channel][i] = packed[3 * i + channel] = value * job.scale[channel] + job.bias[channel];
      }
      if (++noise_x == job.noise_width) noise_x = 0;
    }

    const int64 place = time * job.out_strides[1] + y * job.out_strides[2] + x * job.out_strides[3];
#pragma unroll
    for (int i = 0; i < 3; i++) {
      if (job.out_strides[3] == 1)
        store_as(job, place + i * job.out_strides[0], planar[i], count);
      else
        store_as(job, place + 4 * i, packed + 4 * i, 3 * count - 4 * i);
    }
  }
}
