// The tensor operators' kernels. mix_task.py describes the argument, which comes by value.
//
// In `mix`, a thread owns PIXELS adjacent pixels of a plane in FRAMES frames. It looks their noise
// up once, and keeps the loads of several frames in flight. Its neighbours own the next pixels, so
// a warp reads and writes whole cache lines, 16 bytes a thread for float32.
//
// NVRTC sees no header, so it needs no CUDA toolkit.

#ifndef __CUDACC_RTC__
#include <cassert>
#define __grid_constant__
#endif

constexpr int THREADS = 256, PIXELS = 4, FRAMES = 8;  // mix_cuda.py sizes the grid by these
constexpr int AXES = 16;
enum { FLOAT32, FLOAT16, BFLOAT16, UINT8, FLOAT64, INT8, UINT16, INT16, UINT32, INT32, INT64 };

typedef long long int64;

struct Operand {
  int64 address, dtype;
  double value;
  int64 strides[AXES];
};

struct Task {
  int64 out, dtype, item_size, planes, video_frames, noise_height, noise_width, rank, shape[AXES];
  Operand video, noise, weight, start, stride;
};

struct Taps {
  int starts, weights, count;
};

struct Float16 {
  unsigned short bits;

  Float16() = default;
#ifdef __CUDA_ARCH__
  __device__ Float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#else
  Float16(float value) : bits(host_float16(value)) {}
  operator float() const { return host_from_float16(bits); }
#endif
};

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  __device__ BFloat16(float value) {  // to nearest, ties to even; rounding a NaN would overflow
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float(static_cast<unsigned>(bits) << 16); }
};

template <typename T>
struct alignas(sizeof(T) < 4 ? PIXELS * sizeof(T) : 16) Pixels {
  T at[PIXELS];
};

// Returns `function<the type that dtype names, the type that mixing it gives>(...)`.
#define RETURN_TYPED(dtype, function, ...)                             \
  switch (static_cast<int>(dtype)) {                                   \
    case UINT8: return function<unsigned char, float>(__VA_ARGS__);    \
    case INT8: return function<signed char, float>(__VA_ARGS__);       \
    case UINT16: return function<unsigned short, float>(__VA_ARGS__);  \
    case INT16: return function<short, float>(__VA_ARGS__);            \
    case UINT32: return function<unsigned, float>(__VA_ARGS__);        \
    case INT32: return function<int, float>(__VA_ARGS__);              \
    case INT64: return function<int64, float>(__VA_ARGS__);            \
    case FLOAT16: return function<Float16, Float16>(__VA_ARGS__);      \
    case BFLOAT16: return function<BFloat16, BFloat16>(__VA_ARGS__);   \
    case FLOAT64: return function<double, double>(__VA_ARGS__);        \
    default: return function<float, float>(__VA_ARGS__);               \
  }

template <typename T>
struct SumOf {
  typedef float Type;
};

template <>
struct SumOf<double> {
  typedef double Type;
};

template <typename T>
__device__ __forceinline__ T* pointer(int64 address) {
  return reinterpret_cast<T*>(address);
}

template <typename T, typename Unused = T>
__device__ __forceinline__ T read(int64 address) {
  return *pointer<const T>(address);
}

// Where each operand's part for one plane begins.
struct Places {
  int64 video, noise, weight, start, stride;
};

__device__ __forceinline__ Places locate(const Task& task, int64 plane) {
  Places at = {task.video.address, task.noise.address, task.weight.address, task.start.address,
               task.stride.address};
#pragma unroll 1
  for (int axis = 3; axis < task.rank; axis++) {
    const int64 index = plane % task.shape[axis];
    plane /= task.shape[axis];
    at.video += index * task.video.strides[axis];
    at.noise += index * task.noise.strides[axis];
    at.weight += index * task.weight.strides[axis];
    at.start += index * task.start.strides[axis];
    at.stride += index * task.stride.strides[axis];
  }
  return at;
}

__device__ __forceinline__ double value_at(const Operand& operand, int64 address) {
  if (!operand.address) return operand.value;
  RETURN_TYPED(operand.dtype, read, address)
}

// One thread's part of `mix`.
struct Share {
  int frames, pixels;
  int64 out, source, jump;  // of its first pixel, and from frame to frame of the source
  int64 offsets[PIXELS];    // from its first pixel to each, in the source
  bool adjacent;
};

template <typename T>
struct Copy {
  __device__ T operator()(int, T value) const { return value; }
};

template <typename In, typename Out>
struct Blend {
  typename SumOf<Out>::Type keep, added[PIXELS];

  __device__ Out operator()(int i, In value) const {
    return keep * static_cast<typename SumOf<Out>::Type>(value) + added[i];
  }
};

// `combine(i, value)` makes the output's pixel i from the video's.
template <typename In, typename Out, typename Combine>
__device__ __forceinline__ Pixels<Out> combined(const Pixels<In>& pixels, const Combine& combine) {
  Pixels<Out> made;
#pragma unroll
  for (int i = 0; i < PIXELS; i++) made.at[i] = combine(i, pixels.at[i]);
  return made;
}

template <typename In, typename Out, typename Combine>
__device__ __forceinline__ void write_frames(const Task& task, const Share& own, Combine combine) {
  const int64 frame_bytes = task.shape[0] * task.shape[1] * sizeof(Out);
  const bool wide_out = own.pixels == PIXELS && (own.out | frame_bytes) % alignof(Pixels<Out>) == 0;
  const bool wide_in = own.adjacent && task.video.strides[0] == sizeof(In) &&
                       (own.source | own.jump) % alignof(Pixels<In>) == 0;
  constexpr int HELD = sizeof(In) < 8 ? 4 : 2;  // more would cost registers, and so threads
  int left = own.frames;
  int64 source = own.source, out = own.out;
#ifdef __CUDA_ARCH__
  // NVRTC 12.9 would work out every type's addresses before it branches, and spill registers.
  asm volatile("" : "+l"(source), "+l"(out));
#endif
  if (wide_in && wide_out) {
#pragma unroll 1
    for (; left >= HELD; left -= HELD) {
      Pixels<In> held[HELD];
#pragma unroll
      for (int k = 0; k < HELD; k++, source += own.jump) held[k] = read<Pixels<In>>(source);
#pragma unroll
      for (int k = 0; k < HELD; k++, out += frame_bytes)
        *pointer<Pixels<Out>>(out) = combined<In, Out>(held[k], combine);
    }
  }
#pragma unroll 1
  for (; left; left--, source += own.jump, out += frame_bytes) {
    Pixels<In> held = {};
#pragma unroll
    for (int i = 0; i < PIXELS; i++)
      if (task.video.address) held.at[i] = read<In>(source + own.offsets[i]);
    const Pixels<Out> made = combined<In, Out>(held, combine);
    if (wide_out) {
      *pointer<Pixels<Out>>(out) = made;
    } else {
#pragma unroll
      for (int i = 0; i < PIXELS; i++)
        if (i < own.pixels) pointer<Out>(out)[i] = made.at[i];
    }
  }
}

template <typename T>
__device__ __forceinline__ void copy_frames(const Task& task, const Share& own) {
  write_frames<T, T>(task, own, Copy<T>());
}

template <typename In, typename Out>
__device__ __forceinline__ void blend_frames(const Task& task, const Share& own, double weight,
                                             const double (&noise)[PIXELS]) {
  Blend<In, Out> blend;
  blend.keep = 1 - weight;
#pragma unroll
  for (int i = 0; i < PIXELS; i++) blend.added[i] = weight * noise[i];
  write_frames<In, Out>(task, own, blend);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) mix(const __grid_constant__ Task task) {
  const int64 width = task.shape[0], area = width * task.shape[1], frames = task.shape[2];
  const int64 groups = (area + PIXELS - 1) / PIXELS, runs = (frames + FRAMES - 1) / FRAMES;
  const int64 thread = static_cast<int64>(blockIdx.x) * THREADS + threadIdx.x;
  const int64 pixel = thread % groups * PIXELS, time = thread / groups % runs * FRAMES;
  const int64 plane = thread / groups / runs;
  if (plane >= task.planes) return;

  const Places at = locate(task, plane);
  const int64 start = value_at(task.start, at.start), stride = value_at(task.stride, at.stride);
  // The host cannot check values that lie on the GPU without waiting for them.
  const bool frames_lie_in_the_video =
      start >= 0 && stride >= 1 && start + stride * (frames - 1.0) < task.video_frames;
  assert(frames_lie_in_the_video || !task.video.address);

  Share own;
  own.frames = frames - time < FRAMES ? frames - time : FRAMES;
  own.pixels = area - pixel < PIXELS ? area - pixel : PIXELS;
  own.out = task.out + ((plane * frames + time) * area + pixel) * task.item_size;
  own.jump = stride * task.video.strides[2];

  int64 y = pixel / width, x = pixel % width, noise_at[PIXELS];
  int64 noise_y = task.noise.address ? y % task.noise_height : 0;
  int64 noise_x = task.noise.address ? x % task.noise_width : 0;
  const int64 corner = y * task.video.strides[1] + x * task.video.strides[0];
  own.source = at.video + (start + time * stride) * task.video.strides[2] + corner;
  own.adjacent = x + PIXELS <= width || task.video.strides[1] == width * task.video.strides[0];
#pragma unroll
  for (int i = 0; i < PIXELS; i++) {
    own.offsets[i] = y * task.video.strides[1] + x * task.video.strides[0] - corner;
    noise_at[i] = at.noise + noise_y * task.noise.strides[1] + noise_x * task.noise.strides[0];
    if (i + 1 >= own.pixels) continue;  // past the plane's end, the last pixel is read again
    if (++noise_x == task.noise_width) noise_x = 0;
    if (++x == width) {
      x = noise_x = 0;
      y++;
      if (++noise_y == task.noise_height) noise_y = 0;
    }
  }

  if (!task.noise.address) {
    if (task.item_size == 1) return copy_frames<unsigned char>(task, own);
    if (task.item_size == 2) return copy_frames<unsigned short>(task, own);
    if (task.item_size == 4) return copy_frames<unsigned>(task, own);
    return copy_frames<int64>(task, own);
  }

  const double weight = value_at(task.weight, at.weight);
  double noise[PIXELS];
#pragma unroll
  for (int i = 0; i < PIXELS; i++) noise[i] = value_at(task.noise, noise_at[i]);
  RETURN_TYPED(task.video.address ? task.video.dtype : task.dtype, blend_frames, task, own, weight,
               noise)
}

// The pixels and the taps of one output of `shrink`.
struct Window {
  int64 corner, step, stride;
  const float *down, *across;
  int rows, columns;
};

template <typename In, typename Sum>
__device__ __forceinline__ Sum sum_window(const Window& own) {
  Sum total = 0;
#pragma unroll 1
  for (int j = 0; j < own.rows; j++) {
    Sum row = 0;
#pragma unroll 2
    for (int k = 0; k < own.columns; k++)
      row += own.across[k] * static_cast<Sum>(read<In>(own.corner + j * own.stride + k * own.step));
    total += own.down[j] * row;
  }
  return total;
}

template <typename In, typename Unused>
__device__ __forceinline__ void write_sum(const Task& task, int64 place, const Window& own) {
  if (task.dtype == FLOAT64)
    pointer<double>(task.out)[place] = sum_window<In, double>(own);
  else
    pointer<float>(task.out)[place] = sum_window<In, float>(own);
}

// One thread for each pixel of a tile. The taps of neighbours overlap, so most reads hit the cache.
extern "C" __global__ void __launch_bounds__(THREADS)
    shrink(const __grid_constant__ Task task, Taps rows, Taps columns,
           const int* __restrict__ starts, const float* __restrict__ weights) {
  const int64 width = task.shape[0], height = task.shape[1];
  const int64 thread = static_cast<int64>(blockIdx.x) * THREADS + threadIdx.x;
  const int64 x = thread % width, y = thread / width % height, plane = thread / width / height;
  if (plane >= task.planes) return;

  const int64 step = task.noise.strides[0], stride = task.noise.strides[1];
  const int top = starts[rows.starts + y], left = starts[columns.starts + x];
  const int64 corner = locate(task, plane).noise + top * stride + left * step;
  const float* down = weights + rows.weights + y * rows.count;
  const float* across = weights + columns.weights + x * columns.count;
  const Window own = {corner, step, stride, down, across, rows.count, columns.count};
  RETURN_TYPED(task.noise.dtype, write_sum, task, thread, own)
}
