// Enough of CUDA to run our kernels on the host. Each thread of a block is a coroutine that runs
// until its next barrier. Blocks alternate the order of their threads, so a missing barrier shows.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;

struct Dim3 {
  unsigned x, y, z;
};
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

template <typename To, typename From>
To bits_as(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}
inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned short host_float16(float value) { return bits_as<unsigned short>((_Float16)value); }
inline float host_from_float16(unsigned short bits) { return bits_as<_Float16>(bits); }
inline int atomicAdd(int* total, int value) { return std::exchange(*total, *total + value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

struct Thread {
  ucontext_t context;
  bool finished;
  char stack[1 << 16];
};
static ucontext_t scheduler;
static Thread* running;
static std::function<void()> body;

inline void __syncthreads() { swapcontext(&running->context, &scheduler); }

static void run_block(std::vector<Thread>& threads, bool backwards) {
  for (Thread& thread : threads) {
    thread.finished = false;
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, [] { body(), running->finished = true; }, 0);
  }
  for (bool busy = true; std::exchange(busy, false);) {
    for (unsigned turn = 0; turn < threads.size(); turn++) {
      threadIdx = {backwards ? blockDim.x - 1 - turn : turn, 0, 0};
      running = &threads[threadIdx.x];
      if (running->finished) continue;
      swapcontext(&scheduler, &running->context);
      busy |= !running->finished;
    }
  }
}

// `arguments` points at each argument's bytes, as in cuLaunchKernel.
template <typename... Types>
void run_grid(void (*kernel)(Types...), Dim3 grid, unsigned count, void** arguments) {
  body = [&] {
    [&]<size_t... i>(std::index_sequence<i...>) {
      kernel(*static_cast<Types*>(arguments[i])...);
    }(std::index_sequence_for<Types...>());
  };
  static std::vector<Thread> threads;
  if (threads.size() != count) threads = std::vector<Thread>(count);
  for (Thread& thread : threads) getcontext(&thread.context);
  gridDim = grid, blockDim = {count, 1, 1};
  unsigned block = 0;
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block(threads, block++ % 2);
}
