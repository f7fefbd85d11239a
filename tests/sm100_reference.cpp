// Prints what CUTLASS computes for the descriptors and layouts of fgc's SM100 mainloop, a case to a line.
#include <cstdio>
#include <utility>

#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>

using namespace cute;
using UMMA::Major;

template <int Count, class F> void up_to(F f) { for_each(make_int_sequence<Count>{}, f); }

template <class A, class B, class C, Major MajorA = Major::K, Major MajorB = Major::K>
void instructions(const char* a, const char* b) {
  up_to<32>([&](auto i) {
    constexpr int m = 128 + i / 16 * 128, n = 16 + i % 16 * 16;
    uint32_t word = UMMA::make_instr_desc<A, B, C, m, n, MajorA, MajorB>().desc_;
    std::printf("instruction %s %s %d %d %d %d 0 0 %u\n", a, b, m, n, MajorA == Major::K, MajorB == Major::K, word);
  });
}

template <class T> void in_any_major(const char* name) {
  up_to<4>([&](auto i) { instructions<T, T, float, Major(i.value / 2), Major(i.value % 2)>(name, name); });
}

template <class A, class B, class Scale> void scaled(const char* a, const char* b, int block, unsigned step) {
  up_to<16>([&](auto i) {
    constexpr int m = 128 + i / 8 * 128, n = 32 + i % 8 * 32;
    auto made = UMMA::make_instr_desc_block_scaled<A, B, float, Scale, m, n, Major::K, Major::K>();
    for (unsigned first = 0; first < 4; first += step) {
      uint32_t word = UMMA::make_runtime_instr_desc_block_scaled(made, first << 30, first << 30) >> 32;
      std::printf("instruction %s %s %d %d 1 1 %d %u %u\n", a, b, m, n, block, first, word);
    }
  });
}

// The descriptor at address 0, and the bytes from one MMA's share of K to the next.
template <class T, Major Which, class Atom, int Rows> void matrix() {
  constexpr int depth = 128 / sizeof(T);
  auto layout = tile_to_shape(Atom{}, Shape<Int<Rows>, Int<depth>>{}, Step<_2, _1>{});
  Tensor stage = make_tensor(make_smem_ptr<T>(nullptr), layout);
  uint64_t word = UMMA::make_umma_desc<Which>(local_tile(stage, Shape<Int<Rows>, Int<depth / 4>>{}, make_coord(0, 0))).desc_;
  int step = stage.layout()(0, depth / 4) * sizeof(T);
  std::printf("matrix %d %d %d %d %llu\n", int(sizeof(T)), Which == Major::K, Rows, step, (unsigned long long)word);
}

template <class Load> void load(int columns) {
  using Traits = Copy_Traits<Load>;
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < columns / 2; ++i) {
      int word = typename Traits::ValID{}(typename Traits::DstLayout{}(lane, 32 * i)) / 32;
      std::printf("load %d %d %d %d %d\n", columns, lane, i, word >> 16, word & 0xFFFF);
    }
}

template <int Ctas> void tensor_memory() {
  auto sums = UMMA::tmem_frg<float, float, Ctas>::make(Shape<Shape<_128, _256>, _1, _1>{}).layout();
  using Scales = UMMA::tmem_sf_frg<uint8_t, 16, Ctas, false, UMMA::TmemAllocMode::ScaleFactorDuplicated4by1>;
  auto scales = Scales::make(Shape<Shape<_256, Shape<_16, _4>>, _1, _1>{}).layout();
  for (int i = 0; i < 256; ++i) {
    int word = sums(make_coord(i / 2, i), 0, 0);
    std::printf("accumulator %d %d %d %d\n", i / 2, i, word >> 16, word & 0xFFFF);
    int byte = scales(make_coord(i, make_coord(0, i % 4)), 0, 0);
    std::printf("scale %d %d %d %d %d\n", i, i % 4, byte >> 18, byte >> 2 & 0xFFFF, byte & 3);
  }
}

int main() {
  using E4 = float_e4m3_t;
  using E5 = float_e5m2_t;
  using F4 = float_e2m1_t;
  in_any_major<half_t>("f16"), in_any_major<bfloat16_t>("bf16");
  instructions<tfloat32_t, tfloat32_t, float>("tf32", "tf32");
  up_to<4>([](auto i) {
    constexpr bool a = i / 2, b = i % 2;
    using A = std::conditional_t<a, E5, E4>;
    using B = std::conditional_t<b, E5, E4>;
    instructions<A, B, float>(a ? "e5m2" : "e4m3", b ? "e5m2" : "e4m3");
    scaled<A, B, float_ue8m0_t>(a ? "e5m2" : "e4m3", b ? "e5m2" : "e4m3", 32, 1);
    using I = std::conditional_t<a, int8_t, uint8_t>;
    using J = std::conditional_t<b, int8_t, uint8_t>;
    instructions<I, J, int32_t>(a ? "s8" : "u8", b ? "s8" : "u8");
  });
  scaled<F4, F4, float_ue8m0_t>("f4E2M1FN", "f4E2M1FN", 32, 2);
  scaled<F4, F4, float_ue4m3_t>("f4E2M1FN", "f4E2M1FN", 16, 4);

  matrix<uint8_t, Major::K, UMMA::Layout_K_SW128_Atom<uint8_t>, 128>();
  matrix<half_t, Major::K, UMMA::Layout_K_SW128_Atom<half_t>, 48>();
  matrix<float, Major::K, UMMA::Layout_K_SW128_Atom<float>, 256>();
  matrix<half_t, Major::MN, UMMA::Layout_MN_SW128_Atom<half_t>, 128>();
  matrix<half_t, Major::MN, UMMA::Layout_MN_SW64_Atom<half_t>, 96>();
  matrix<half_t, Major::MN, UMMA::Layout_MN_SW32_Atom<half_t>, 48>();
  auto atom = make_tensor(make_smem_ptr<uint8_t>(nullptr), Layout<Shape<_32, Shape<_16, _2>>, Stride<_16, Stride<_1, _0>>>{});
  std::printf("atom %llu\n", (unsigned long long)UMMA::make_umma_desc<Major::K>(atom).desc_);

  load<SM100_TMEM_LOAD_16dp256b1x>(8), load<SM100_TMEM_LOAD_16dp256b2x>(16);
  load<SM100_TMEM_LOAD_16dp256b4x>(32), load<SM100_TMEM_LOAD_16dp256b8x>(64);
  tensor_memory<1>(), tensor_memory<2>();
}
