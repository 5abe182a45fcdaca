// The kernels of DynamicEmbedding. Buckets are those of `cpu/tables/buckets.py`, bit for bit.
// Every number that is read from memory is checked before it is used as a position.

#define THREADS 256
#define FOR_EACH(i, count) \
  ROLLED for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < (count); \
              i += (i64)gridDim.x * THREADS)

constexpr int SLOTS = 5;
constexpr i64 ABSENT = -1, PADDING = -2;

// A mark is a row plus one, or zero in a free slot. `passes` counts the ids that went on.
struct alignas(16) Bucket {
  i64 ids[SLOTS];
  u32 marks[SLOTS], passes;
};

struct Table {
  Bucket* buckets;
  u64 length, salt;

  EMBER u64 home(i64 id) const {
    u64 mixed = id ^ salt;
    mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15ull;
    mixed = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9ull;
    return (mixed >> 32) * length >> 32;
  }

  EMBER Bucket* probe(u64 home, u64 step) const {
    return buckets + (home + step < length ? home + step : home + step - length);
  }
};

struct Ids { Table table; const i64* ids; i64* rows; i64 count; };
struct Search { Ids given; i64 has_padding, padding; };

EMBER i64 row_of(const Table& table, i64 id) {
  const u64 home = table.home(id);
  ROLLED for (u64 step = 0; step < table.length; ++step) {
    const Bucket bucket = *table.probe(home, step);
    u32 mark = 0;
    UNROLLED for (int slot = 0; slot < SLOTS; ++slot)
      mark |= bucket.ids[slot] == id ? bucket.marks[slot] : 0;
    if (mark || !bucket.passes) return (i64)mark - 1;
  }
  return ABSENT;
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_find(const Search a) {
  FOR_EACH(i, a.given.count) {
    const i64 id = a.given.ids[i];
    a.given.rows[i] = a.has_padding && id == a.padding ? PADDING : row_of(a.given.table, id);
  }
}

// Threads claim slots by their marks. None looks at ids meanwhile.
EMBER void put(const Table& table, i64 id, u32 mark) {
  const u64 home = table.home(id);
  ROLLED for (u64 step = 0; step < table.length; ++step) {
    Bucket* bucket = table.probe(home, step);
    for (int slot = 0; slot < SLOTS; ++slot)
      if (atomicCAS(&bucket->marks[slot], 0u, mark) == 0) {
        bucket->ids[slot] = id;
        return;
      }
    atomicAdd(&bucket->passes, 1u);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_place(const Ids a) {
  FOR_EACH(i, a.count) put(a.table, a.ids[i], (u32)a.rows[i] + 1);
}

// A row's mark is in one slot only, so the thread that clears it need not look at ids.
EMBER void take(const Table& table, i64 id, u32 mark) {
  const u64 home = table.home(id);
  ROLLED for (u64 step = 0; step < table.length; ++step) {
    Bucket* bucket = table.probe(home, step);
    for (int slot = 0; slot < SLOTS; ++slot)
      if (atomicCAS(&bucket->marks[slot], mark, 0u) == mark) return;
    atomicAdd(&bucket->passes, ~0u);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_remove(const Ids a) {
  FOR_EACH(i, a.count) take(a.table, a.ids[i], (u32)a.rows[i] + 1);
}

// Rows are copied in `width` units of `unit` bytes, which their addresses are multiples of.
struct Copy {
  void* matrix;
  u64 length;
  const i64* rows;
  i64 count;
  void* values;
  i64 width, unit;
  u64* winners;
};

template <bool GATHERS, class Unit> EMBER void copy_units(const Copy& a) {
  FOR_EACH(item, a.count * a.width) {
    const u64 i = (u64)item / (u64)a.width, column = item - i * a.width, row = a.rows[i];
    Unit *matrix = (Unit*)a.matrix, *values = (Unit*)a.values;
    if (GATHERS) {
      Unit found = {};
      if (row < a.length) found = matrix[row * a.width + column];
      values[item] = found;
    } else if (row < a.length && a.winners[row] == i) {
      matrix[row * a.width + column] = values[item];
    }
  }
}

template <bool GATHERS> EMBER void copy(const Copy& a) {
  if (a.unit == 16) copy_units<GATHERS, Pack<u32, 4>>(a);
  else if (a.unit == 8) copy_units<GATHERS, u64>(a);
  else if (a.unit == 4) copy_units<GATHERS, u32>(a);
  else copy_units<GATHERS, u16>(a);
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_gather(const Copy a) {
  copy<true>(a);
}

// `winners` starts unset. After these two it has the last position of each row that is written.
extern "C" __global__ void __launch_bounds__(THREADS) ember_table_enter(const Copy a) {
  FOR_EACH(i, a.count) if ((u64)a.rows[i] < a.length) atomicExch(a.winners + a.rows[i], 0ull);
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_contest(const Copy a) {
  FOR_EACH(i, a.count) if ((u64)a.rows[i] < a.length) atomicMax(a.winners + a.rows[i], (u64)i);
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_scatter(const Copy a) {
  copy<false>(a);
}

enum Mode : i64 { SUM, MEAN, MAX };
enum Type : i64 { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

struct Pool {
  const void* matrix;
  u64 length;
  const i64* rows;
  i64 count;
  const i64* bounds;
  i64 bags;
  const void* weights;
  void* result;
  i64 width;
  Mode mode;
  Type type;
};

EMBER float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
EMBER double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// A thread adds up one column of one bag, in the order of its ids.
template <class Stored, class Widen, class Narrow>
EMBER void pool(const Pool& a, Widen widen, Narrow narrow) {
  const Stored *matrix = (const Stored*)a.matrix, *weights = (const Stored*)a.weights;
  FOR_EACH(item, a.bags * a.width) {
    const u64 bag = (u64)item / (u64)a.width, column = item - bag * a.width;
    const i64 start = maximum<i64>(a.bounds[bag], 0), stop = minimum(a.bounds[bag + 1], a.count);
    auto total = widen(Stored());
    i64 members = 0;
    ROLLED for (i64 i = start; i < stop; ++i) {
      const i64 row = a.rows[i];
      if (row == PADDING) continue;
      const auto value = widen((u64)row < a.length ? matrix[row * a.width + column] : Stored());
      if (a.mode == MAX) total = !members || total < value ? value : total;
      else total = weights ? multiply_add(value, widen(weights[i]), total) : total + value;
      ++members;
    }
    ((Stored*)a.result)[item] = narrow(a.mode == MEAN && members ? total / members : total);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) ember_table_pool(const Pool a) {
  const auto same = [](auto x) { return x; };
  if (a.type == FLOAT16)
    pool<u16>(a, [](u16 x) { return from_float16(x); }, [](float x) { return to_float16(x); });
  else if (a.type == BFLOAT16)
    pool<u16>(a, [](u16 x) { return from_bfloat16(x); }, [](float x) { return to_bfloat16(x); });
  else if (a.type == FLOAT32) pool<float>(a, same, same);
  else pool<double>(a, same, same);
}
