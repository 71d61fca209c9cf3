// Enough of CUDA and of CuPy's headers to run the generated kernel on a CPU.
// A warp's 32 threads are fibres that yield to one another at every shuffle.
#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdlib>
#include <functional>
#include <tuple>
#include <ucontext.h>

#define __device__ static
#define __global__
#define CUDART_INF_F INFINITY
#define CUDART_NAN NAN
namespace STD = std;
using std::atan2, std::exp, std::fmax, std::isnan, std::log1p, std::max, std::min, std::sqrt;

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static unsigned _floor_divide(unsigned left, unsigned right) { return left / right; }

struct Buffer { void* data; long long shape[2]; };
template <typename Value, int dimensions, bool, bool> struct CArray {
  Buffer buffer;
  CArray(Buffer buffer) : buffer(buffer) {}
  const long long* shape() const { return buffer.shape; }
  Value& operator[](long long index) const {
    if (index < 0 || index >= buffer.shape[0] * buffer.shape[1]) abort();
    return static_cast<Value*>(buffer.data)[index];
  }
  template <typename Pair> Value& _indexing(Pair at) const {
    return (*this)[at.first * buffer.shape[1] + at.second];
  }
};

const int WARP = 32;
static jmp_buf scheduler, paused[WARP];
static float offered[2][WARP];
static long shuffles[WARP];
static bool finished[WARP];
static std::function<void()> thread_body;

static float __shfl_xor_sync(unsigned, float value, int flip, int) {
  const int lane = threadIdx.x % WARP;
  const long turn = shuffles[lane]++;
  offered[turn % 2][lane] = value;
  if (!_setjmp(paused[lane])) _longjmp(scheduler, 1);
  if (shuffles[lane ^ flip] <= turn) abort();  // the partner took another branch
  return offered[turn % 2][lane ^ flip];
}

static void fibre() {
  thread_body();
  finished[threadIdx.x % WARP] = true;
  _longjmp(scheduler, 1);
}

static void run_warp(unsigned first_thread) {
  static char stacks[WARP][1 << 16];
  static int lane, round;
  std::fill_n(finished, WARP, false);
  std::fill_n(shuffles, WARP, 0);
  for (round = 0; std::count(finished, finished + WARP, false); round++)
    for (lane = 0; lane < WARP; lane++) {
      threadIdx.x = first_thread + lane;
      if (finished[lane] || _setjmp(scheduler)) continue;
      if (round) _longjmp(paused[lane], 1);
      ucontext_t context;
      getcontext(&context);
      context.uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
      makecontext(&context, fibre, 0);
      setcontext(&context);
    }
}

static void run_grid(unsigned blocks, unsigned threads, std::function<void()> body) {
  thread_body = body;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (unsigned first = 0; first < threads; first += WARP) run_warp(first);
}
