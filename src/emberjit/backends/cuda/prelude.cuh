// What generated kernels call. NVRTC declares CUDA's own functions, so nothing is included.

#define EMBER __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// float16 and bfloat16 are held as their bits.

#ifdef __CUDA_ARCH__
EMBER float from_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

EMBER u16 to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

EMBER float from_bfloat16(u16 bits) { return __uint_as_float((u32)bits << 16); }

EMBER u16 to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  // The instruction for a pair has four times the throughput of that for one.
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  return pair >> 16;
#else
  u32 bits = __float_as_uint(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

// Arithmetic that needs more than one expression. No operand makes any of it undefined.

template <class T> EMBER T maximum(T a, T b) { return a < b ? b : a; }
template <class T> EMBER T minimum(T a, T b) { return b < a ? b : a; }
EMBER double maximum(double a, double b) { return a != a ? a : b != b ? b : fmax(a, b); }
EMBER double minimum(double a, double b) { return a != a ? a : b != b ? b : fmin(a, b); }

EMBER float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a ? a : b != b ? b : fmaxf(a, b);
#endif
}

EMBER float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a ? a : b != b ? b : fminf(a, b);
#endif
}

template <class T> EMBER bool is_minus_one(T x) { return (T)-1 < 0 && x == (T)-1; }

template <class T> EMBER T quotient(T a, T b) {
  return b == 0 ? (T)-1 : is_minus_one(b) ? (T)(0 - (u64)a) : (T)(a / b);
}

template <class T> EMBER T leftover(T a, T b) {
  return b == 0 ? a : is_minus_one(b) ? (T)0 : (T)(a % b);
}

template <class T> EMBER T shift_left(T a, T count) {
  return (u64)count >= 8 * sizeof(T) ? (T)0 : (T)((u64)a << count);
}

template <class T> EMBER T shift_right(T a, T count) {
  return (u64)count >= 8 * sizeof(T) ? (T)(a < (T)1 && a != 0 ? -1 : 0) : (T)(a >> count);
}

// A negative exponent gives 0 unless the base is 1 or -1.
template <class T> EMBER T power(T base, T exponent) {
  if ((i64)exponent < 0) return base == 1 || is_minus_one(base) ? (exponent & 1 ? base : 1) : 0;
  u64 product = 1, square = base;
  for (u64 rest = exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) product *= square;
  return (T)product;
}

// N neighbours in memory. Narrow ones stay inside whole words until they are used, so that a
// thread can have many loads in flight without waiting to take one apart.

template <class T, int SIZE, int BYTES> struct WordOf { typedef T type; };
template <class T, int BYTES> struct WordOf<T, 1, BYTES> { typedef u32 type; };
template <class T, int BYTES> struct WordOf<T, 2, BYTES> { typedef u32 type; };
template <class T> struct WordOf<T, 1, 2> { typedef u16 type; };

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  typedef typename WordOf<T, sizeof(T), N * sizeof(T)>::type Word;
  static constexpr int SHARING = sizeof(Word) / sizeof(T), BITS = 8 * sizeof(T);
  Word words[N / SHARING];

  EMBER T get(int lane) const {
    if constexpr (SHARING == 1) return words[lane];
    else return (T)(words[lane / SHARING] >> lane % SHARING * BITS);
  }

  // The lane must be zero.
  EMBER void put(int lane, T value) {
    if constexpr (SHARING == 1) words[lane] = value;
    else words[lane / SHARING] |= ((u32)value & ((1u << BITS) - 1)) << lane % SHARING * BITS;
  }
};

// A view may start at any element, so alignment is a test. Only `count` lanes touch memory.
template <int N, class T> EMBER bool is_vector(const T* first, int count) {
  return count == N && (u64)first % alignof(Pack<T, N>) == 0;
}

template <int N, class T> EMBER Pack<T, N> load(const T* first, int count) {
  if (is_vector<N>(first, count)) return *(const Pack<T, N>*)first;
  Pack<T, N> pack = {};
  UNROLLED for (int lane = 0; lane < N; ++lane)
    if (lane < count) pack.put(lane, first[lane]);
  return pack;
}

template <int N, class T> EMBER void store(T* first, int count, const T (&values)[N]) {
  if (is_vector<N>(first, count)) {
    Pack<T, N> pack = {};
    UNROLLED for (int lane = 0; lane < N; ++lane) pack.put(lane, values[lane]);
    *(Pack<T, N>*)first = pack;
  } else {
    UNROLLED for (int lane = 0; lane < N; ++lane)
      if (lane < count) first[lane] = values[lane];
  }
}

// A team is `size` threads that are `gap` apart in their block; both are powers of two. Every
// thread of the block must call this, and each gets the totals of its own team. They are combined
// in a fixed order. `scratch` is shared, with room for N values a thread.
template <int THREADS, int N, class T, class Operation>
EMBER void combine(T (&values)[N], int gap, int size, void* scratch, Operation operation) {
  const int span = gap * size, thread = threadIdx.x;
  UNROLLED for (int distance = 1; distance < 32; distance *= 2)
    if (gap <= distance && distance < span)
      UNROLLED for (int k = 0; k < N; ++k)
        values[k] = operation(values[k], (T)__shfl_xor_sync(0xFFFFFFFFu, +values[k], distance));
  if (span <= 32 || size == 1) return;

  T* shared = (T*)scratch;
  UNROLLED for (int k = 0; k < N; ++k) shared[k * THREADS + thread] = values[k];
  __syncthreads();
  const int first = (thread & -span) + (thread & (gap - 1)), step = gap < 32 ? 32 : gap;
  UNROLLED for (int k = 0; k < N; ++k) {
    values[k] = shared[k * THREADS + first];
    for (int other = step; other < span; other += step)
      values[k] = operation(values[k], shared[k * THREADS + first + other]);
  }
  __syncthreads();
}

// The smallest team, up to a whole block, that has a thread for each item.
template <int THREADS> EMBER int team_for(i64 items) {
  return items >= THREADS ? THREADS : items <= 1 ? 1 : 1 << (32 - __clz((int)items - 1));
}

EMBER void fail() {
  __assertfail("index or class out of range", "emberjit", 0, "a fused kernel", sizeof(char));
}
