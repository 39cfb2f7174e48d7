"""The platforms that generated code is tested on."""

from support.native import Platform, with_sixteen_lanes

from planish.targets import runs_here, target

_AVX512 = target("x86-64-v4")
# Code that is only built needs no optimising, which takes most of a compiler's time.
_AVX512_FLAGS = () if runs_here(_AVX512) else ("-O0",)

PLATFORMS = {
    "gcc": Platform(target("cpu")),
    "clang": Platform(target("cpu"), "clang"),
    "c99": Platform(target("generic"), flags=("-O1", "-std=c99", "-pedantic", "-Wall", "-Werror")),
    "aarch64": Platform(target("aarch64")),
    "avx512-gcc": Platform(_AVX512, "gcc", _AVX512_FLAGS),
    "avx512-clang": Platform(_AVX512, "clang", _AVX512_FLAGS),
    "16-lanes": Platform(with_sixteen_lanes(), "clang", ("-O1", "-Wno-psabi")),
}
